"""What this host has of an NPU and its software."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from vllm_forge.backends.ascend import cann, npus, schema, stacks
from vllm_forge.backends.ascend.cann import Cann
from vllm_forge.backends.ascend.npus import Npu
from vllm_forge.backends.ascend.request import cann_option
from vllm_forge.backends.ascend.schema import AscendTarget
from vllm_forge.backends.protocol import HostReport, Note
from vllm_forge.context import Context
from vllm_forge.errors import HostError
from vllm_forge.host import numa, resources
from vllm_forge.host.numa import Node
from vllm_forge.serving.machine import Machine
from vllm_forge.wheels.manifest import Ability, Dtype, Manifest

_SHARE = 0.9
"""Of an NPU's memory, vLLM takes this much by default."""
_ABILITIES = {
    "modelslim": Ability(
        kind="format",
        title="ModelSlim",
        runs=True,
        dtypes=get_args(Dtype),
        cpu_flags=(),
        reason=None,
    )
}
"""The plugin's own format. We have no table of the rest."""


@dataclass(frozen=True)
class Device:
    """What this host has of an NPU and its software."""

    chips: list[Npu]
    cann: Cann | None

    def obstacle(self, target: AscendTarget, wanted_cann: str) -> str | None:
        names, found = sorted({chip.name for chip in self.chips}), self.cann
        if not names:
            return "this host has no NPU that npu-smi lists"
        if not any(map(target.npu_names.fullmatch, names)):
            return f"this host's NPU is a {' and '.join(names)}, which {target.name} is not for"
        if not found or not stacks.cann_fits(found.version, wanted_cann):
            return (
                f"it needs CANN {wanted_cann}; this host has {found.version if found else 'none'}"
            )
        if not found.nnal or not stacks.cann_fits(found.nnal, wanted_cann):
            return f"it needs NNAL {wanted_cann}; this host has {found.nnal or 'none'}"
        return None


def device(ctx: Context) -> Device:
    return Device(npus.probe(), cann.find(ctx.host.arch, cann_option(ctx.settings)[1]))


def _target(chip: Npu) -> AscendTarget | None:
    known = schema.targets().values()
    return next((target for target in known if target.npu_names.fullmatch(chip.name)), None)


def _notes(found: Device) -> Iterator[Note]:
    is_usable = any(map(_target, found.chips))
    for chip in found.chips:
        detail = f"{chip.name}, card {chip.card}, {chip.memory_mib} MiB, {chip.health}"
        if not _target(chip):
            fix = "The Ascend plugin does not support this chip. Use a CPU target, or another NPU."
            yield Note("npu", detail, "warning" if is_usable else "problem", fix)
        elif chip.health.upper() != "OK":
            yield Note("npu", detail, "warning", "See `npu-smi info -t health`.")
        else:
            yield Note("npu", detail)
    wanted = " or ".join(each.stack.cann for each in reversed(schema.stacks()))
    install = f"Install CANN and NNAL {wanted}, or name their folder with --cann."
    if not (toolkit := found.cann):
        if is_usable:
            yield Note("cann", "none", "problem", install)
        elif not found.chips:
            yield Note("npu", "none")
        return
    detail = ", ".join(f"{name} {version}" for name, version in toolkit.versions.items())
    if not any(stacks.cann_fits(toolkit.version, each.stack.cann) for each in schema.stacks()):
        yield Note("cann", detail, "problem" if is_usable else "warning", install)
    elif is_usable and not toolkit.nnal:
        yield Note("cann", detail, "problem", f"Install NNAL {toolkit.version}, which has libatb.")
    else:
        yield Note("cann", detail)


def examine(ctx: Context) -> HostReport:
    found, options = device(ctx), {}
    if target := next(filter(None, map(_target, found.chips)), None):
        options["target"] = target.name
        for each in schema.stacks():
            if found.cann and stacks.cann_fits(found.cann.version, each.stack.cann):
                options["vllm"] = each.stack.vllm
    return HostReport(list(_notes(found)), options)


def check_hardware(ctx: Context, record: Manifest) -> None:
    if why := device(ctx).obstacle(schema.targets()[record.target], record.requires.cann or ""):
        raise HostError(f"This result cannot run here: {why}.", "`doctor` shows what is there.")


def machine(ctx: Context, installed: Manifest | None) -> Machine | None:
    chips = [chip for chip in npus.probe() if _target(chip)]
    if not (chips and (target := _target(chips[0]))):
        return None
    visible = numa.parse_list(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    nodes = [
        Node(number, (), int(chip.memory_mib * resources.MIB * _SHARE))
        for number, chip in enumerate(chips[: len(visible) or None])
    ]
    free = sum(node.free for node in nodes)
    return Machine(target.name, True, target.dtypes, target.dtypes, nodes, free, _ABILITIES)
