"""The NUMA nodes that this process may run on."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vllm_forge.host import resources


@dataclass(frozen=True)
class Node:
    number: int
    cores: tuple[int, ...]
    """One logical CPU of each physical core: a second thread on a core only slows the kernels."""
    free: int


def split(node: Node, count: int) -> list[Node]:
    """Equal shares of it. With fewer cores than shares, a core is in several."""
    each = max(1, len(node.cores) // count)
    starts = (share * each % len(node.cores) for share in range(count))
    return [Node(node.number, node.cores[at : at + each], node.free // count) for at in starts]


def parse_list(text: str) -> list[int]:
    """Linux's way of writing CPUs, such as 0-3,8."""
    spans = re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    return [cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)]


def _physical(system: Path, cpus: Collection[int]) -> tuple[int, ...]:
    cores: dict[str, int] = {}
    for cpu in sorted(cpus):
        siblings = system / f"cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return tuple(cores.values())


def _free(node: Path) -> int:
    """With the page cache, which the kernel gives up."""
    text = (node / "meminfo").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:MemFree|ctive\(file\)|SReclaimable): +(\d+)", text)))


def nodes(allowed: Collection[int] = (), system: Path = Path("/sys/devices/system")) -> list[Node]:
    usable, found = set(allowed or os.sched_getaffinity(0)), []
    for node in system.glob("node/node[0-9]*"):
        if cpus := usable.intersection(parse_list((node / "cpulist").read_text())):
            found.append(Node(int(node.name[4:]), _physical(system, cpus), _free(node)))
    if len(found) < 2:
        return [
            Node(
                found[0].number if found else 0, _physical(system, usable), resources.free_memory()
            )
        ]
    return sorted(found, key=lambda node: node.number)
