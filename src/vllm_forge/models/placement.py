"""Where each of vLLM's workers runs, and on how many threads. Nothing here reads the host."""

from __future__ import annotations

import math
from dataclasses import dataclass

from vllm_forge.host.numa import Node
from vllm_forge.host.resources import GIB, MIB, SHARED_MEMORY
from vllm_forge.models.machine import Machine

_CORES_TO_SPARE_ONE = 8
"""On a node with fewer, the kernels gain more from the last core than the front end does."""
_GROUP_RING = 24 * MIB
_THREAD_BUFFER = 4 * MIB
"""For the sums and the tensors that workers exchange."""


@dataclass(frozen=True)
class Workers:
    sharing: int = 1
    """Those that share each layer."""
    stages: int = 1
    """Groups of those, each with a part of the layers."""
    replicas: int = 1

    @property
    def count(self) -> int:
        return self.sharing * self.stages * self.replicas


@dataclass(frozen=True)
class Placement:
    nodes: list[Node]
    """One for each worker, with the cores that it may use and its share of the memory."""
    threads: int = 0
    """Of each worker on a CPU."""
    is_bound: bool = False
    """Whether each thread stays on one core."""
    shared_memory: int = 0
    """What the workers need in /dev/shm. With none, one worker runs in the engine's process."""


def thread_limit(machine: Machine, asked: int | None) -> int | None:
    """Of all workers together."""
    return asked or (max(1, math.floor(machine.quota)) if machine.quota else None)


def _shares(node: Node, count: int) -> list[Node]:
    """With fewer cores than shares, a core is in several."""
    each = max(1, len(node.cores) // count)
    starts = (share * each % len(node.cores) for share in range(count))
    return [Node(node.number, node.cores[at : at + each], node.free // count) for at in starts]


def place(machine: Machine, workers: Workers, threads: int | None = None) -> Placement:
    """On the nodes with the most memory. If there are more workers than nodes, they share those."""
    count, limit = workers.count, thread_limit(machine, threads)
    roomy = sorted(machine.nodes, key=lambda node: (-round(node.free / GIB), -len(node.cores)))
    nodes = sorted(roomy[:count], key=lambda node: node.number)
    if machine.has_own_memory:
        return Placement(nodes)
    on_each = (len(range(at, count, len(nodes))) for at in range(len(nodes)))
    nodes = [share for each in zip(nodes, on_each, strict=True) for share in _shares(*each)]
    cores = min(len(node.cores) for node in nodes)  # the slowest worker sets the pace
    most = cores - 1 if cores >= _CORES_TO_SPARE_ONE and not threads else cores
    each = max(1, min(most, limit // count)) if limit else most
    exchanges = (workers.sharing > 1) + (workers.stages > 1)
    needed = workers.replicas * SHARED_MEMORY + exchanges * count * each * _THREAD_BUFFER
    needed += (workers.sharing > 1) * (count // workers.sharing) * _GROUP_RING
    if count == 1 and needed > machine.shared_memory:
        return Placement(nodes, each)  # vLLM binds no threads in the engine's process
    # Under a limit, other programs use these cores too, and a bound thread cannot leave a busy one.
    # But only binding gives several workers a node each: vLLM takes that of a worker's lowest CPU.
    if count == 1 and each < most:
        return Placement(nodes, each, shared_memory=needed)
    return Placement([Node(n.number, n.cores[:each], n.free) for n in nodes], each, True, needed)
