"""Copy the libraries that a wheel needs into it and tag it, with auditwheel."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.errors import BuildError, CheckError
from vllm_forge.wheels import policy
from vllm_forge.wheels.wheel import read_wheel

EPOCH = "315532800"
"""The date of every file in a wheel: 1980, the earliest that a zip file can hold."""


def patchelf() -> Path:
    """The one installed with us, whether or not our environment is on PATH."""
    package = distribution("patchelf")
    file = next(file for file in package.files or () if file.name == "patchelf")
    return Path(str(package.locate_file(file))).resolve()


def repair(
    ctx: Context,
    wheel: Path,
    platform_tag: str,
    libraries: Path | None,
    provided: Sequence[str] = policy.FROM_TORCH,
    *,
    compress: bool = True,
) -> Path:
    """Only `libraries` is searched, so that nothing of the build host's gets in.

    A `platform_tag` of "auto" takes the oldest that is true. What `provided` names stays out.
    """

    def make(out: Path) -> None:
        if platform_tag != "auto" and (symbols := policy.too_new(read_wheel(wheel), platform_tag)):
            raise CheckError(
                f"The wheel cannot be {platform_tag}: it needs {policy.some(symbols)}.",
                "Change the patch that uses them, or define them in "
                "recipes/cpu/src/cxx_compat.cpp.",
            )
        env = process.toolkit_environment(path=[patchelf().parent]) | {"SOURCE_DATE_EPOCH": EPOCH}
        advice = "Check what your patches link."
        with ctx.store.scratch() as temporary:
            ctx.run(
                [
                    *(sys.executable, "-m", "vllm_forge.wheels.repair_child", platform_tag, wheel),
                    *("--wheel-dir", out, "--only-plat", "--ldpaths", libraries or ""),
                    *([] if compress else ["--zip-compression-level", "0"]),
                    *(f"--exclude={name}" for name in provided),
                ],
                Failure(BuildError, "auditwheel could not repair the wheel.", advice),
                env=env | {"TMPDIR": str(temporary)},
            )

    inputs = [wheel, platform_tag, libraries, provided, compress]
    return next(ctx.store.entry("packaged", inputs, make).glob("*.whl"))


def before_assembly(
    ctx: Context, wheel: Path, platform_tag: str, libraries: Path, files: Mapping[str, Path]
) -> Path:
    """`files` join the wheel later, so the libraries among them are not looked for."""
    own = sorted(Path(name).name for name in files if name.endswith(".so") or ".so." in name)
    return repair(ctx, wheel, platform_tag, libraries, [*policy.FROM_TORCH, *own], compress=False)
