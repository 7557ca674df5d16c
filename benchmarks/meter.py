"""Run a command and record its time and the memory of its processes."""

from __future__ import annotations

import resource
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_forge import process
from vllm_forge.context import explain

_MIB = 1 << 20


@dataclass(frozen=True)
class Reading:
    seconds: float
    cpu_seconds: float
    own_mib: int
    """The peak of the command's first process."""
    largest_mib: int
    """The peak of the largest process that it started."""


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _peak_mib(pid: int) -> int:
    """The kernel's own high-water mark, so that a peak between two looks is not missed."""
    for line in Path(f"/proc/{pid}/status").read_text(encoding="utf-8").splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024 // _MIB
    return 0


def measure(argv: process.Argv, log: Path, env: Mapping[str, str], cwd: Path) -> Reading:
    began, cpu_before, own, largest = time.monotonic(), _cpu_seconds(), 0, 0
    with process.start(argv, process.Log(log), env=env, cwd=cwd) as child:
        while child.process.poll() is None:
            with suppress(OSError, psutil.Error):
                own = max(own, _peak_mib(child.process.pid))
                for started in psutil.Process(child.process.pid).children(recursive=True):
                    largest = max(largest, _peak_mib(started.pid))
            # Often at first, so that a short run is timed closely; then without taking a core.
            time.sleep(0.02 if time.monotonic() - began < 5 else 0.5)
        seconds = time.monotonic() - began
    if not child.ok:
        raise SystemExit(f"{argv[0]} failed: {explain(child)}\nSee {log}.")
    return Reading(round(seconds, 2), round(_cpu_seconds() - cpu_before), own, largest)
