"""The shapes of the files in build_matrix/."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints

Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class DataFile(Data):
    schema_version: Literal[1]


class Defaults(DataFile):
    default_python: str
    oldest_release: str
    why_not_older: str


class Variant(Data):
    name: str
    label: str
    module: str
    runs_on: str
    cpu_flags: tuple[str, ...]
    features: tuple[str, ...]

    def lacking(self, flags: frozenset[str]) -> list[str]:
        return [flag for flag in self.cpu_flags if flag not in flags]


class Target(DataFile):
    name: str
    description: str
    backend: Literal["cpu"]
    arch: str
    glibc: str
    lock_glibc: str
    toolchain: str
    compiler: str
    required_checks: tuple[str, ...]
    variants: tuple[Variant, ...]

    @property
    def platform_tag(self) -> str:
        return f"manylinux_{self.glibc.replace('.', '_')}_{self.arch}"

    @property
    def isa_choices(self) -> list[str]:
        return ["all", *(variant.name for variant in self.variants), "native"]


class Archive(Data):
    file: str
    sha256: Sha256
    size: int


class Steering(Data):
    """What one release needs for one target."""

    patches: tuple[str, ...]
    add_sources: tuple[str, ...] = ()
    add_defines: tuple[str, ...] = ()
    batches: tuple[tuple[str, ...], ...] = ()


class Release(DataFile):
    version: str
    torch: str
    pythons: tuple[str, ...]
    source: Archive
    targets: dict[str, Steering]


class CondaPackage(Archive):
    name: str
    version: str
    subdir: str


class CondaLock(DataFile):
    subdir: str
    specs: tuple[str, ...]
    without: tuple[str, ...] = ()
    """Dependencies that only serve parts we never run."""
    packages: tuple[CondaPackage, ...] = ()
