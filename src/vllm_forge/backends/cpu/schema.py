"""The CPU targets, and their part of each release's file."""

from __future__ import annotations

from packaging.version import Version
from pydantic import Field

from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, GitPin, Platform, Release, Target
from vllm_forge.wheels.manifest import Dtypes, OneDnn

ONEDNN_LABELS: dict[OneDnn, str] = {"none": "nodnnl"}
"""The word that a version gets for a choice other than its target's first."""


class Variant(Data):
    name: str
    label: str = ""
    aliases: tuple[str, ...] = ()
    module: str
    runs_on: str
    oldest_cpu: str | None = None
    cpu_flags: tuple[str, ...]
    features: tuple[str, ...]
    dtypes: Dtypes
    compiler_flags: tuple[str, ...]
    """The instructions that its library must be compiled for, and no others."""
    optional_flags: tuple[str, ...] = ()
    """Patterns of further flags that need nothing more of the CPU."""
    flags_before: dict[str, tuple[str, ...]] = {}
    """The `compiler_flags` of the releases before each of these, the oldest first."""
    held_to: dict[str, str] = {}
    """Variables that keep oneDNN and torch on a better CPU to the instructions of this variant."""
    attention_parts: int = 3
    """The steps that its attention is compiled in. See forge/attention_part.h."""
    companions: tuple[Variant, ...] = ()
    """Better libraries for some of its CPUs. They go in its wheel if the release has them."""
    tuning: tuple[str, ...] = ()
    """The additions that it has in one build. Only `tuning.tuned` sets them."""

    def flags_for(self, release: str) -> tuple[str, ...]:
        base = Version(Version(release).base_version)
        older = (flags for until, flags in self.flags_before.items() if base < Version(until))
        return next(older, self.compiler_flags)

    def lacking(self, flags: frozenset[str]) -> list[str]:
        return [flag for flag in self.cpu_flags if flag not in flags]


class CpuTarget(Target):
    lacks: tuple[str, ...] = ()
    onednn: tuple[OneDnn, ...]
    variants: tuple[Variant, ...]

    @property
    def platform(self) -> Platform:
        return catalog.platforms()[self.arches[0]]

    @property
    def all_variants(self) -> list[Variant]:
        """With their companions."""
        return [each for variant in self.variants for each in (variant, *variant.companions)]

    @property
    def one_variant_a_wheel(self) -> bool:
        """Whether the variants' libraries have the same name."""
        return len({variant.module for variant in self.variants}) < len(self.variants)

    @property
    def isa_choices(self) -> list[str]:
        """The default first."""
        names = [variant.name for variant in self.variants]
        aliases = [alias for variant in self.variants for alias in variant.aliases]
        return [*([] if self.one_variant_a_wheel else ["all"]), *names, "native", *aliases]


class Steering(Data):
    """What one release needs for one target."""

    patches: tuple[str, ...]
    companions: tuple[str, ...] = ()
    """The companion variants that its source has."""
    add_sources: tuple[str, ...] = ()
    add_defines: tuple[str, ...] = ()
    deps: dict[str, GitPin] = {}


class CpuRelease(Release):
    targets: dict[str, Steering] = {}
    borrowed: bool = Field(False, exclude=True)
    """Whether this is another release's data, so that no lock was tested with it."""
    is_backtested: bool = Field(False, exclude=True)
    """Whether to act as if we had seen only the code of earlier releases."""


def targets() -> dict[str, CpuTarget]:
    return catalog.targets("cpu", CpuTarget)


def target_for(arch: str) -> CpuTarget | None:
    return next((target for target in targets().values() if arch in target.arches), None)


def releases(target: CpuTarget) -> list[CpuRelease]:
    """The releases listed for `target`, the oldest first."""
    return [each for each in catalog.releases(CpuRelease) if target.name in each.targets]
