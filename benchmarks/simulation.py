"""Replay a ninja build on more cores than this machine has. Every step keeps its measured time."""

from __future__ import annotations

import heapq
import re
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from graphlib import TopologicalSorter
from pathlib import Path
from typing import TypedDict


class Step(TypedDict):
    start: float
    seconds: float
    needs: list[str]


def read(ninja: Path, build: Path) -> dict[str, Step]:
    """The steps that have run in a build folder, each under the name of its first output."""
    dot = subprocess.check_output([ninja, "-C", build, "-t", "graph"], text=True)
    nodes = {name: node for node, name in re.findall(r'(?m)^"(\w+)" \[label="(.*)"\]$', dot)}
    inputs = defaultdict(list)
    for source, target in re.findall(r'(?m)^"(\w+)" -> "(\w+)"', dot):
        inputs[target].append(source)

    runs: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for line in (build / ".ninja_log").read_text(encoding="utf-8").splitlines()[1:]:
        start, end, _, output, command = line.split("\t")
        runs[start, end, command].append(output)
    names = {nodes[each]: run[0] for run in runs.values() for each in run if each in nodes}

    def needs(output: str) -> list[str]:
        found, waiting, seen = set(), list(inputs[nodes.get(output, "")]), set()
        while waiting:
            if (node := waiting.pop()) in names:
                found.add(names[node])
            elif node not in seen:  # a source file, or a name for several steps
                seen.add(node)
                waiting += inputs[node]
        return sorted(found - {output})

    return {
        run[0]: Step(
            start=int(start) / 1000, seconds=(int(end) - int(start)) / 1000, needs=needs(run[0])
        )
        for (start, end, _), run in runs.items()
    }


def measured(steps: Mapping[str, Step]) -> float:
    """How long ninja really ran."""
    return max(step["start"] + step["seconds"] for step in steps.values())


def seconds_on(cores: int, steps: Mapping[str, Step]) -> float:
    """Among the steps that are ready, the one that ninja really started first goes first."""
    graph = TopologicalSorter({name: step["needs"] for name, step in steps.items()})
    graph.prepare()
    now, ready, running = 0.0, list[tuple[float, str]](), list[tuple[float, str]]()
    while graph.is_active():
        for name in graph.get_ready():
            heapq.heappush(ready, (steps[name]["start"], name))
        while ready and len(running) < cores:
            name = heapq.heappop(ready)[1]
            heapq.heappush(running, (now + steps[name]["seconds"], name))
        now, name = heapq.heappop(running)
        graph.done(name)
    return now
