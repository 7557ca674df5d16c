"""The compiler, its glibc sysroot and the libraries that go into a wheel, from conda-forge."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from vllm_forge.context import Context
from vllm_forge.envs import conda
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Target


@dataclass(frozen=True)
class Toolchain:
    prefix: Path
    triplet: str
    versions: dict[str, str]

    @property
    def gcc(self) -> str:
        return next(version for name, version in self.versions.items() if "gcc_impl" in name)

    def tool(self, name: str) -> Path:
        return self.prefix / "bin" / f"{self.triplet}-{name}"


def _remove_rpath(prefix: Path) -> None:
    """conda's GCC writes its own folder into all that it links, and fails if that has a space."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        text = re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text(encoding="utf-8"))
        specs.write_text(text, encoding="utf-8")


def prepare(ctx: Context, target: Target) -> Toolchain:
    lock = catalog.conda_lock(target.toolchain)
    prefix = conda.prefix(ctx, lock, "toolchain", _remove_rpath)
    return Toolchain(prefix, target.compiler, {p.name: p.version for p in lock.packages})
