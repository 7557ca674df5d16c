"""The NUMA nodes that this process may run on."""

from __future__ import annotations

import os
import re
from collections import Counter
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


def _free(meminfo: Path) -> int:
    """With the page cache, which the kernel gives up."""
    text = meminfo.read_text()
    return 1024 * sum(map(int, re.findall(r"(?:MemFree|ctive\(file\)|SReclaimable): +(\d+)", text)))


def nodes(allowed: Collection[int] = (), system: Path = Path("/sys/devices/system")) -> list[Node]:
    """Nodes that list the same cores are parts of one, which has the lowest of their numbers."""
    usable = set(allowed or os.sched_getaffinity(0))
    numbers, free = dict[tuple[int, ...], int](), Counter[int]()
    listed = {int(path.parent.name[4:]): path for path in system.glob("node/node[0-9]*/meminfo")}
    for number, meminfo in sorted(listed.items()):
        if cpus := usable.intersection(parse_list(meminfo.with_name("cpulist").read_text())):
            free[numbers.setdefault(_physical(system, cpus), number)] += _free(meminfo)
    found = [Node(number, cores, free[number]) for cores, number in numbers.items()]
    return found or [Node(0, _physical(system, usable), resources.free_memory())]
