"""What this host has of an NPU and its software."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.host import cann, npus, parts
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.host.npus import Npu
from vllm_forge.backends.ascend.request import cann_option
from vllm_forge.backends.ascend.schema import AscendTarget
from vllm_forge.context import Context
from vllm_forge.errors import HostError
from vllm_forge.host import numa, resources
from vllm_forge.host.numa import Node
from vllm_forge.models.machine import Machine
from vllm_forge.wheels.manifest import Ability, Dtype, Manifest

OTHER_HARDWARE = "Use a CPU target, or another NPU."
_FIRST_GENERATION = re.compile(r"(Ascend)?910(Pro|Premium)?[AB]|910")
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

    def wrong_chip(self, target: AscendTarget) -> str | None:
        if not (names := sorted({chip.name for chip in self.chips})):
            return "this host has no NPU that npu-smi lists"
        if not any(map(target.npu_names.fullmatch, names)):
            return f"this host's NPU is a {' and '.join(names)}, which {target.name} is not for"
        return None

    def obstacle(self, target: AscendTarget, wanted_cann: str) -> str | None:
        faults = (fault.text for fault in parts.faults(self.cann, target, wanted_cann))
        return self.wrong_chip(target) or next(faults, None)


def device(ctx: Context) -> Device:
    return Device(npus.probe(), cann.find(ctx.host.arch, cann_option(ctx.settings)[1]))


def target_of(chip: Npu) -> AscendTarget | None:
    known = schema.targets().values()
    return next((target for target in known if target.npu_names.fullmatch(chip.name)), None)


def why_unsupported(chip: Npu) -> str:
    is_first = _FIRST_GENERATION.fullmatch(chip.name)
    what = (
        f"The {chip.name} is a first-generation Ascend 910."
        if is_first
        else f"The NPU is a {chip.name}."
    )
    return f"{what} The Ascend plugin does not support this chip."


def refuse_unsupported(chips: Sequence[Npu]) -> None:
    """If this host has NPUs, and no software would make any of them work."""
    if chips and not any(map(target_of, chips)):
        raise HostError(why_unsupported(chips[0]), OTHER_HARDWARE)


def check_hardware(ctx: Context, record: Manifest) -> None:
    found, target = device(ctx), schema.targets()[record.target]
    refuse_unsupported(found.chips)
    if why := found.wrong_chip(target):
        raise HostError(f"This result cannot run here: {why}.", "`doctor` shows what is there.")
    wanted = record.requires.cann or ""
    if faults := list(parts.faults(found.cann, target, wanted)):
        raise HostError(
            f"This result cannot run here: {', and '.join(fault.text for fault in faults)}.",
            parts.commands((f.part for f in faults), found.cann, target, wanted, ctx.host.arch),
        )


def machine(ctx: Context, installed: Manifest | None) -> Machine | None:
    chips = [chip for chip in npus.probe() if target_of(chip)]
    if not (chips and (target := target_of(chips[0]))):
        return None
    visible = numa.parse_list(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    nodes = [
        Node(number, (), int(chip.memory_mib * resources.MIB * _SHARE))
        for number, chip in enumerate(chips[: len(visible) or None])
    ]
    free = sum(node.free for node in nodes)
    return Machine(target.name, True, target.dtypes, target.dtypes, nodes, free, _ABILITIES)
