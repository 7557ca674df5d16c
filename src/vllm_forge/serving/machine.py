"""What a model has to fit on: this host's NUMA nodes, or its NPUs."""

from __future__ import annotations

import os
from dataclasses import dataclass

from vllm_forge.context import Context
from vllm_forge.errors import HostError
from vllm_forge.host import npus, numa, resources
from vllm_forge.host.numa import Node
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import AscendTarget, Target, Variant
from vllm_forge.wheels.manifest import Manifest

_NPU_SHARE = 0.9
"""Of an NPU's memory, vLLM takes this much by default."""


@dataclass(frozen=True)
class Machine:
    name: str
    """The kernel variant, or the Ascend target."""
    is_npu: bool
    native: tuple[str, ...]
    """The 16-bit dtypes that it computes in without converting them."""
    works: tuple[str, ...]
    nodes: list[Node]
    """On Ascend, one for each chip."""
    free: int
    """Of all nodes together, within a cgroup's limit."""


def cpu_target(ctx: Context) -> Target | None:
    return next((each for each in catalog.targets().values() if each.arch == ctx.host.arch), None)


def runnable(ctx: Context) -> list[Variant]:
    target = cpu_target(ctx)
    return [v for v in target.variants if not v.lacking(ctx.host.flags)] if target else []


def npu_target(chip: npus.Npu) -> AscendTarget | None:
    known = catalog.ascend_targets().values()
    return next((target for target in known if target.npu_names.fullmatch(chip.name)), None)


def _npus(chips: list[npus.Npu], target: AscendTarget) -> Machine:
    visible = numa.parse_list(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    nodes = [
        Node(number, (), int(chip.memory_mib * resources.MIB * _NPU_SHARE))
        for number, chip in enumerate(chips[: len(visible) or None])
    ]
    free = sum(node.free for node in nodes)
    return Machine(target.name, True, target.dtypes, target.dtypes, nodes, free)


def probe(ctx: Context, installed: Manifest | None) -> Machine:
    """With the kernels that are installed, or else the best that this host could have."""
    if installed is None or installed.plugin:
        chips = [chip for chip in npus.probe() if npu_target(chip)]
        if chips and (target := npu_target(chips[0])):
            return _npus(chips, target)
    held = {variant.name for variant in installed.variants} if installed else None
    variants = [v for v in runnable(ctx) if held is None or v.name in held]
    if not variants:
        raise HostError("None of vLLM's kernels runs on this host.", "`doctor` says why.")
    wanted = os.environ.get("FORGE_CPU_VARIANT")
    variant = next((v for v in variants if v.name == wanted), variants[-1])
    native = tuple(d for d, how in variant.dtypes.items() if how == "native" and d != "float32")
    works = tuple(variant.dtypes)
    return Machine(variant.name, False, native, works, numa.nodes(), resources.free_memory())
