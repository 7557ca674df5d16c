"""The cores, memory and disk that this process may really use, cgroup limits included."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

MIB = 1 << 20
GIB = 1 << 30
SHARED_MEMORY = 400 * MIB
"""What the rings between vLLM's engine and its worker take of /dev/shm."""
SHARED_MEMORY_ADVICE = "Start the container with --shm-size=4g. In a pod, mount an emptyDir there."


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and every one above it, in both versions: a limit on any applies."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, name = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The cores' worth of time that a cgroup allows, or None without a limit."""
    quotas = []
    for group in _cgroups("cpu", root):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():  # no limit reads "max" or "-1"
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def cgroup_headroom(root: Path = Path("/")) -> int | None:
    """Bytes left under the tightest memory limit. The page cache can be dropped, so it is free."""
    rooms = []
    for group in _cgroups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            cached = sum(
                int(stat.get(f"total_{key}", stat.get(key, 0)))
                for key in ("inactive_file", "active_file")
            )
            rooms.append(max(0, int(limit[0]) - int(used[0] if used else 0) + cached))
    return min(rooms, default=None)


def cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, math.ceil(cpu_quota() or allowed))


def free_memory() -> int:
    free, headroom = int(psutil.virtual_memory().available), cgroup_headroom()
    return free if headroom is None else min(free, headroom)


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def free_shared_memory() -> int:
    folder = Path("/dev/shm")
    return shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
