"""The toolchain's libraries that go into a wheel, made to run with an old libstdc++."""

from __future__ import annotations

import fnmatch
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm_forge import process
from vllm_forge.backends.cpu import recipe
from vllm_forge.context import Context, Failure
from vllm_forge.envs import conda
from vllm_forge.envs.toolchain import Toolchain
from vllm_forge.errors import BuildError
from vllm_forge.matrix.schema import CondaLock, CondaPackage
from vllm_forge.network import indexes
from vllm_forge.store.digest import file_sha256
from vllm_forge.wheels import elf, sbom
from vllm_forge.wheels.repair import patchelf
from vllm_forge.wheels.wheel import Wheel

_COMPAT = "libforge_compat.so"
_SOURCE = recipe.FOLDER / "src/cxx_compat.cpp"
_ONEDNN = "libdnnl.so.?"
_BUNDLED = (_ONEDNN, "libnuma.so.?")


def portable(ctx: Context, toolchain: Toolchain) -> Path:
    """A folder of copies, in which oneDNN takes its newest C++ symbols from cxx_compat.cpp."""

    def run(*argv: str | Path) -> None:
        failure = Failure(BuildError, "Could not prepare the bundled libraries.", "See the log.")
        ctx.run(argv, failure, env=process.environment())

    def make(folder: Path) -> None:
        options = ("-O2", "-shared", "-fPIC", "-s", f"-Wl,-soname,{_COMPAT}")
        run(toolchain.tool("g++"), *options, _SOURCE, "-o", folder / _COMPAT)
        supplied = elf.exports(folder / _COMPAT)
        for pattern in _BUNDLED:
            for original in (toolchain.libraries / "lib").glob(pattern):
                copy = Path(shutil.copyfile(original, folder / original.name))
                run(toolchain.tool("strip"), copy)
                if pattern == _ONEDNN:
                    # torch exports templates of the oneDNN inside it. Left to the loader, they set
                    # up torch's kernels in place of ours, and products fall back to scalar loops.
                    elf.bind_to_itself(copy)
                with copy.open("rb") as file:
                    wanted = supplied.intersection(elf.inspect(file).imports)
                if wanted:
                    elf.drop_version_needs(copy, wanted)
                    run(patchelf(), "--add-needed", _COMPAT, copy)
        for library in folder.iterdir():
            library.chmod(0o755)  # the wheel keeps the mode, which must not be the user's umask

    return ctx.store.entry("libraries", toolchain.prefix, make)


def licences(ctx: Context, lock: CondaLock) -> dict[CondaPackage, Path]:
    """A folder of licence texts for each package that a wheel may take a library from."""

    def folder_for(package: CondaPackage) -> Path:
        patterns = recipe.load().bundled[package.name].licence_files

        def make(folder: Path) -> None:
            with ctx.store.scratch() as unpacked:
                conda.extract(ctx, lock, package, unpacked)
                for name, text in sbom.texts(unpacked, patterns).items():
                    (folder / name).write_bytes(text)

        return ctx.store.entry("licences", [package.sha256, patterns], make)

    return {each: folder_for(each) for each in lock.packages if each.name in recipe.load().bundled}


def described(packages: Mapping[CondaPackage, Path], wheel: Wheel) -> Iterator[sbom.Part]:
    """Those that `wheel` holds. auditwheel lists only what a system's own packages supplied."""
    for package, folder in packages.items():
        bundled = recipe.load().bundled[package.name]
        if fnmatch.filter(wheel.files, bundled.file):
            purl = f"pkg:conda/{package.name}@{package.version}"
            purl += f"?channel={indexes.CHANNEL}&subdir={package.subdir}"
            texts = sbom.texts(folder, ["*"])
            yield sbom.Part(
                package.name, package.version, bundled.licence, purl, package.sha256, texts
            )
    if fnmatch.filter(wheel.files, "vllm.libs/libforge_compat*"):
        yield sbom.Part("forge_compat", None, sha256=file_sha256(_SOURCE))
