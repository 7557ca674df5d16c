"""Copy the libraries that a wheel needs into it and tag it, with auditwheel."""

from __future__ import annotations

import sys
from importlib.metadata import distribution
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.errors import BuildError

FROM_TORCH = ("libtorch*.so", "libc10*.so", "libgomp.so.1")
"""torch has loaded these before vLLM's kernels load, and its copy must be the only one."""

EPOCH = "315532800"
"""The date of every file in a wheel: 1980, the earliest that a zip file can hold."""


def patchelf() -> Path:
    """The one installed with us, whether or not our environment is on PATH."""
    package = distribution("patchelf")
    file = next(file for file in package.files or () if file.name == "patchelf")
    return Path(str(package.locate_file(file))).resolve()


def repair(ctx: Context, wheel: Path, platform_tag: str, libraries: Path, out: Path) -> None:
    """Only `libraries` is searched, so that nothing of the build host's gets in."""
    ctx.run(
        [
            *(sys.executable, "-m", "auditwheel", "repair", wheel, "--wheel-dir", out),
            *("--plat", platform_tag, "--only-plat", "--ldpaths", libraries),
            *(f"--exclude={name}" for name in FROM_TORCH),
        ],
        Failure(
            BuildError,
            f"The wheel cannot be made {platform_tag}.",
            f"`vllm-forge audit {wheel}` shows what it needs. A patch may have added that.",
        ),
        env=process.toolkit_environment(path=[patchelf().parent]) | {"SOURCE_DATE_EPOCH": EPOCH},
    )
