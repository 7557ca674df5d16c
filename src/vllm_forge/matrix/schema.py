"""The shapes of the files in build_matrix/."""

from __future__ import annotations

from typing import Annotated, Literal

from packaging.version import Version
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class DataFile(Data):
    schema_version: Literal[1]


class Defaults(DataFile):
    default_python: str
    extras: tuple[str, ...]
    never_loaded: tuple[str, ...]
    losses: dict[str, str]
    licences: dict[str, str]


class RequirementRules(Data):
    drop: tuple[str, ...] = ()
    drop_local_version: tuple[str, ...] = ()


class Emulation(Data):
    default_cpu: str | None = None
    qemu: dict[str, str] = {}
    systems: dict[str, str] = {}
    cpus: tuple[str, ...] = ()


class Platform(DataFile):
    """Linux on one architecture: how to compile, install and emulate for it."""

    arch: str
    glibc: str
    lock_glibc: str
    page_size: int
    compiler: str
    toolchains: dict[str, str]
    emulation: Emulation = Emulation()

    @property
    def tag(self) -> str:
        return f"manylinux_{self.glibc.replace('.', '_')}_{self.arch}"

    def with_lock_for(self, glibc: str) -> Platform:
        return self.model_copy(update={"lock_glibc": glibc})


class Target(DataFile):
    """What every target's file has. Its back end adds the rest."""

    name: str
    description: str
    backend: str
    arches: tuple[str, ...]
    required_checks: tuple[str, ...] = ()


class Archive(Data):
    file: str
    sha256: Sha256
    size: int
    url: str | None = Field(default=None, exclude=True)
    """For this run, if it is not on the main index."""


class _Pin(Data):
    marker: str
    """A file by which the source is recognised."""
    place: str = ""
    """Where the plugin's build looks for it: a folder, or a .tar.gz file."""


class GitPin(_Pin):
    git: str
    commit: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{40}$")]

    def __str__(self) -> str:
        return f"{self.git}@{self.commit}"


class UrlPin(_Pin):
    url: str
    sha256: Sha256

    def __str__(self) -> str:
        return self.url


Pin = GitPin | UrlPin


class Release(DataFile):
    """What every release's file has. A back end adds a table of its own."""

    version: str
    torch: str
    pythons: tuple[str, ...]
    needs_glibc: dict[str, str] = {}
    source: Archive

    def too_new_for(self, glibc: str) -> list[str]:
        """The optional requirements that have no wheel for this glibc."""
        return [name for name, need in self.needs_glibc.items() if Version(need) > Version(glibc)]


class CondaPackage(Archive):
    name: str
    version: str
    subdir: str


class CondaLock(DataFile):
    subdir: str
    glibc: str = "2.28"
    """The oldest that the packages have to run on."""
    specs: tuple[str, ...]
    without: tuple[str, ...] = ()
    """Dependencies that only serve parts we never run."""
    packages: tuple[CondaPackage, ...] = ()
