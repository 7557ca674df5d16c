"""The compiler, its glibc sysroot and the libraries that go into a wheel, from conda-forge."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from vllm_forge.context import Context
from vllm_forge.envs import conda
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Platform


@dataclass(frozen=True)
class Toolchain:
    prefix: Path
    triplet: str
    versions: dict[str, str]
    arch: str
    """Of the code that it makes."""
    libraries: Path
    """The prefix of the headers and libraries for that architecture."""

    @property
    def gcc(self) -> str:
        return next(version for name, version in self.versions.items() if "gcc_impl" in name)

    def tool(self, name: str) -> Path:
        return self.prefix / "bin" / f"{self.triplet}-{name}"

    @property
    def cmake_defines(self) -> dict[str, str]:
        """Naming the system makes CMake take every build for a cross build, native ones too."""
        return {
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": self.arch,
            "CMAKE_C_COMPILER": str(self.tool("gcc")),
            "CMAKE_CXX_COMPILER": str(self.tool("g++")),
            "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
            "CMAKE_LIBRARY_PATH": str(self.libraries / "lib"),
        }


def _remove_rpath(prefix: Path) -> None:
    """conda's GCC writes its own folder into all that it links, and fails if that has a space."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        text = re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text(encoding="utf-8"))
        specs.write_text(text, encoding="utf-8")


def prepare(ctx: Context, platform: Platform, outside: Path | None = None) -> Toolchain:
    lock = catalog.conda_lock(platform.toolchains[ctx.host.arch])
    return at(ctx, platform, conda.prefix(ctx, lock, "toolchain", _remove_rpath, outside))


def at(ctx: Context, platform: Platform, prefix: Path) -> Toolchain:
    """One that `prepare` has installed."""
    lock = catalog.conda_lock(platform.toolchains[ctx.host.arch])
    return Toolchain(
        prefix=prefix,
        triplet=platform.compiler,
        versions={package.name: package.version for package in lock.packages},
        arch=platform.arch,
        libraries=prefix if ctx.host.arch == platform.arch else prefix / platform.compiler,
    )
