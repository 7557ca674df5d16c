"""The rows of `doctor` for NPUs and CANN, and the stack that suits them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.host import hardware, parts
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.host.npus import Npu
from vllm_forge.backends.ascend.releases import stacks
from vllm_forge.backends.ascend.schema import AscendTarget
from vllm_forge.backends.protocol import HostReport, Note
from vllm_forge.context import Context


def _chips(chips: Sequence[Npu], asked: AscendTarget | None) -> Iterator[Note]:
    is_usable = any(map(hardware.target_of, chips))
    for chip in chips:
        detail = f"{chip.name}, card {chip.card}, {chip.memory_mib} MiB, {chip.health}"
        if not (own := hardware.target_of(chip)):
            fix = f"{hardware.why_unsupported(chip)} {hardware.OTHER_HARDWARE}"
            yield Note("npu", detail, "warning" if is_usable else "problem", fix)
        elif asked and own != asked:
            yield Note("npu", detail, "warning", f"This chip runs {own.name}, not {asked.name}.")
        elif chip.health.upper() != "OK":
            yield Note("npu", detail, "warning", "See `npu-smi info -t health`.")
        else:
            yield Note("npu", detail)


def _software(
    found: Cann | None, target: AscendTarget, wanted: str, arch: str, runs: bool
) -> Iterator[Note]:
    """Without `runs`, this host only compiles, which takes no NNAL."""
    faults = {fault.part: fault.text for fault in parts.faults(found, target, wanted)}
    if found and parts.TOOLKIT not in faults:
        yield Note("cann", _versions(found))
    for part, text in faults.items():
        status: Literal["warning", "problem"] = (
            "warning" if part == parts.NNAL and not runs else "problem"
        )
        name = "cann" if part == parts.TOOLKIT else part
        yield Note(name, text, status, parts.commands([part], found, target, wanted, arch))


def _versions(found: Cann) -> str:
    ops = [f"{found.ops.name or 'ops'} {found.ops.version or ''}".strip()] if found.ops else []
    return ", ".join([*(f"{name} {version}" for name, version in found.versions.items()), *ops])


def examine(ctx: Context) -> HostReport:
    found, asked = hardware.device(ctx), schema.targets().get(ctx.settings.target or "")
    notes, cann = list(_chips(found.chips, asked)), found.cann
    own = next(filter(None, map(hardware.target_of, found.chips)), None)
    # Advice on CANN would be of no use beside a chip that nothing supports.
    if not (target := asked or own) or (found.chips and not own):
        absent = [] if found.chips else [Note("npu", "none")]
        return HostReport([*notes, *([Note("cann", _versions(cann))] if cann else absent)])
    options, wanted = {"target": target.name}, stacks.default().stack.cann
    if fitting := stacks.fitting(cann.version, target) if cann else []:
        best = min(fitting, key=lambda each: not each.listed)  # an index may lack the others
        options, wanted = options | dict([best.option]), best.cann
    elif near := cann and stacks.near_miss(cann.version, target):
        options, wanted = options | dict([near.option]), near.cann
    notes += _software(cann, target, wanted, ctx.host.arch, own == target)
    return HostReport(notes, options)
