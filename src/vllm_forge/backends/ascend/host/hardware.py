"""What this host has of an NPU and its software."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from packaging.version import Version

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.host import cann, npus, parts
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.host.npus import Npu
from vllm_forge.backends.ascend.releases import stacks
from vllm_forge.backends.ascend.request import cann_option
from vllm_forge.backends.ascend.schema import AscendTarget, Stack
from vllm_forge.context import Context
from vllm_forge.errors import HostError
from vllm_forge.host import numa
from vllm_forge.host.numa import Node
from vllm_forge.host.resources import MIB
from vllm_forge.models.machine import Machine
from vllm_forge.models.placement import Placement
from vllm_forge.wheels.manifest import Ability, Claims, Dtype, Manifest

OTHER_HARDWARE = "Use a CPU target, or another NPU."
_FIRST_GENERATION = re.compile(r"(Ascend)?910(Pro|Premium)?[AB]|910")
VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
_MASK_BYTES = 4
"""For each pair of tokens: one mask in float16 for whole prompts, and one for their parts."""
_PLAIN_FORMATS = {"modelslim": "ascend", "w8a8": "compressed-tensors"}
"""Those that every chip runs if the plugin takes their method. Of others, only some kinds run."""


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


def _visible(count: int) -> Sequence[int]:
    return numa.parse_list(os.environ.get(VISIBLE, "")) or range(count)


def show_only(placed: Placement | None) -> dict[str, str]:
    """vLLM takes the first chips that it sees, even if another program uses them."""
    chosen = [node.number for node in placed.nodes] if placed else []
    is_usual = chosen == list(_visible(len(chosen))[: len(chosen)])
    return {} if is_usual else {VISIBLE: ",".join(map(str, chosen))}


def _stack(ctx: Context, target: AscendTarget) -> Stack:
    """With nothing installed, the listed one that is nearest to what `doctor` advises."""
    found = cann.find(ctx.host.arch, cann_option(ctx.settings)[1])
    fitting = stacks.fitting(found.version, target) if found else []
    best = min(fitting, key=lambda each: not each.listed, default=None)
    return stacks.nearest(best.vllm if best else None, lambda s: target.takes(s.stack.plugin)).stack


def machine(ctx: Context, installed: Manifest | None) -> Machine | None:
    chips = [chip for chip in npus.probe() if target_of(chip)]
    if not (chips and (target := target_of(chips[0]))):
        return None
    nodes = [
        Node(number, (), max(0, chip.memory_mib - chip.used_mib) * MIB)
        for number, chip in enumerate(chips)
        if number in _visible(len(chips))
    ]
    if not nodes:
        raise HostError(
            f"{VISIBLE} names none of the {len(chips)} NPUs here.", "They count from 0."
        )
    plugin = installed and installed.plugin
    stack = stacks.nearest(installed.vllm).stack if installed else _stack(ctx, target)
    listed = Claims(formats=stack.formats.get(target.kernel_folder), dtypes=target.dtypes)
    claims = (plugin and plugin.claims) or listed
    works = Ability(
        kind="format", title="", runs=True, dtypes=get_args(Dtype), cpu_flags=(), reason=None
    )
    has_mask = Version((plugin or stack).torch_npu) < Version(target.long_mask_before)
    return Machine(
        target.name,
        True,
        claims.dtypes,
        claims.dtypes,
        nodes,
        sum(node.free for node in nodes),
        {
            name: works.model_copy(update={"title": name})
            for name, method in _PLAIN_FORMATS.items()
            if method in (claims.formats or ["ascend"])
        },
        device_memory=chips[0].memory_mib * MIB,
        cache_share=target.cache_share,
        mask_bytes=_MASK_BYTES * has_mask,
        claims=claims,
    )
