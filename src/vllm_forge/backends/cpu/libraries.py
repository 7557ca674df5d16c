"""The toolchain's libraries that go into a wheel, made to run with an old libstdc++."""

from __future__ import annotations

import shutil
from pathlib import Path

from vllm_forge import process
from vllm_forge.backends.cpu import recipe
from vllm_forge.context import Context, Failure
from vllm_forge.envs.toolchain import Toolchain
from vllm_forge.errors import BuildError
from vllm_forge.store.digest import file_sha256
from vllm_forge.wheels import elf
from vllm_forge.wheels.repair import patchelf

_COMPAT = "libforge_compat.so"
_BUNDLED = ("libdnnl.so.?", "libnuma.so.?")


def portable(ctx: Context, toolchain: Toolchain) -> Path:
    """A folder of copies, in which oneDNN takes its newest C++ symbols from cxx_compat.cpp."""
    source = recipe.FOLDER / "src/cxx_compat.cpp"

    def run(*argv: str | Path) -> None:
        failure = Failure(BuildError, "Could not prepare the bundled libraries.", "See the log.")
        ctx.run(argv, failure, env=process.environment())

    def make(folder: Path) -> None:
        options = ("-O2", "-shared", "-fPIC", "-s", f"-Wl,-soname,{_COMPAT}")
        run(toolchain.tool("g++"), *options, source, "-o", folder / _COMPAT)
        supplied = elf.exports(folder / _COMPAT)
        for pattern in _BUNDLED:
            for original in (toolchain.libraries / "lib").glob(pattern):
                copy = Path(shutil.copyfile(original, folder / original.name))
                run(toolchain.tool("strip"), copy)
                with copy.open("rb") as file:
                    wanted = supplied.intersection(elf.inspect(file).imports)
                if wanted:
                    elf.drop_version_needs(copy, wanted)
                    run(patchelf(), "--add-needed", _COMPAT, copy)
        for library in folder.iterdir():
            library.chmod(0o755)  # the wheel keeps the mode, which must not be the user's umask

    inputs = [toolchain.prefix, _BUNDLED, *map(file_sha256, (source, Path(__file__)))]
    return ctx.store.entry("libraries", inputs, make)
