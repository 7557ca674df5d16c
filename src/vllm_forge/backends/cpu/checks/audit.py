"""The static checks of a CPU wheel: those of any wheel, and that it holds what it promises."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator

from packaging.requirements import Requirement

from vllm_forge.backends.cpu.compile import tuning
from vllm_forge.backends.cpu.plan import promised_variants, promises_onednn
from vllm_forge.backends.cpu.schema import CpuTarget, Variant
from vllm_forge.wheels.audit import Audit
from vllm_forge.wheels.manifest import Manifest
from vllm_forge.wheels.wheel import DAMAGE, Wheel

VARIANTS_FILE = "vllm/_cpu_variant.json"
"""In our wheels: every variant of the architecture, and whether it is `built`."""


def _listed_variants(wheel: Wheel, target: CpuTarget) -> list[Variant]:
    """Those that it may load, whether or not their libraries are there."""
    if not target.one_variant_a_wheel:
        return list(target.variants)
    if VARIANTS_FILE not in wheel.files:  # built for its build host, so it may need anything
        return [target.variants[-1], *target.variants[-1].companions]
    try:
        built = {row["name"] for row in json.loads(wheel.text(VARIANTS_FILE)) if row["built"]}
    except (*DAMAGE, LookupError, TypeError, ValueError):
        return []  # which is all that vLLM could load, too
    return [variant for variant in target.all_variants if variant.name in built]


def _tuning(wheel: Wheel) -> dict[str, list[str]]:
    try:
        return {row["name"]: list(row["tuning"]) for row in json.loads(wheel.text(VARIANTS_FILE))}
    except (*DAMAGE, LookupError, TypeError, ValueError):  # not ours, or older than the key
        return {}


def held_variants(wheel: Wheel, target: CpuTarget) -> list[Variant]:
    """Each with the tuning that the wheel says it has."""
    added = _tuning(wheel)
    return [tuning.tuned(each, added.get(each.name, ())) for each in _held(wheel, target)]


def _held(wheel: Wheel, target: CpuTarget) -> list[Variant]:
    if any("_C_stable_libtorch" in name for name in wheel.files):  # its _C is for a GPU
        return []
    modules = {name.partition(".")[0] for name in wheel.files if name.endswith(".so")}
    return [each for each in _listed_variants(wheel, target) if f"vllm/{each.module}" in modules]


class CpuAudit(Audit):
    def __init__(
        self,
        wheel: Wheel,
        target: CpuTarget,
        expected_files: Collection[str] = (),
        record: Manifest | None = None,
        *,
        guessed: bool = False,
    ) -> None:
        """If the target is only `guessed` from the wheel's tag, the wheel may be for a GPU."""
        super().__init__(wheel, expected_files, page_size=target.platform.page_size)
        self._target, self._record, self._guessed = target, record, guessed
        self._promised = promised_variants(target, wheel.version)

    def tags(self) -> Iterator[str]:
        platforms, target = self.wheel.platforms, self._target
        if not any(each.endswith(target.arches) for each in platforms):
            yield f"it is tagged {platforms[0]}, and {target.name} is for {target.arches[0]}"
        yield from super().tags()

    def metadata(self) -> Iterator[str]:
        yield from super().metadata()
        if self._promised:
            torch = (r for r in map(Requirement, self.wheel.requirements) if r.name == "torch")
            if not any(spec.operator == "==" for each in torch for spec in each.specifier):
                yield "it does not pin torch, although its kernels fit one release only"
            yield from self.bare_version()

    def contents(self) -> Iterator[str]:
        yield from super().contents()
        wheel, target, record = self.wheel, self._target, self._record
        held, listed = _held(wheel, target), _listed_variants(wheel, target)
        companions = [each for variant in self._promised for each in variant.companions]
        for variant in (*self._promised, *(each for each in companions if each in listed)):
            if variant not in held:
                yield f"{wheel.version} promises the {variant.name} kernels, which it lacks"
        for variant in held if self._promised else ():
            if variant not in (*self._promised, *companions):
                yield f"it holds the {variant.name} kernels, which {wheel.version} does not say"
        if not (held or self._promised or self._guessed):
            yield f"it holds no kernels for {target.name}"
        if record and (held := held_variants(wheel, target)):
            if [each.name for each in record.variants] != [each.name for each in held]:
                yield "the manifest lists other variants than it holds"
            elif [each.tuning for each in record.variants] != [each.tuning for each in held]:
                yield "the manifest lists other tuning than it has"
            if not set(record.requires.cpu_flags) >= set(held[0].cpu_flags):
                yield "the manifest asks less of the CPU than its kernels do"
            if (record.onednn != "none") != promises_onednn(wheel.version):
                yield f"the manifest says that oneDNN is {record.onednn}, unlike its version"
