"""Take from the cache what has gone unused the longest, but nothing that a run is using."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vllm_forge.store import locks, uv_cache
from vllm_forge.store.files import remove
from vllm_forge.store.locks import use_lock

SCRATCH, UV, LOGS = "tmp", "uv", "logs"
_USE_LOCK = re.compile(r"[0-9a-f]{20}\.use")
_BESIDE = re.compile(r"\.(whole|files|lock|part|trash|[0-9a-f]{8})")
"""The last is a draft of the inventory."""
_LOG = re.compile(r"\d{8}-\d{6}-(\d+)\.log")


@dataclass(eq=False)
class Item:
    """A folder with its marker, inventory and locks; uv's cache; or a log."""

    kind: str
    place: Path
    last_used: float

    @property
    def _parts(self) -> list[Path]:
        if self.kind == UV:
            return uv_cache.parts(self.place)
        beside = self.place.parent.glob(f"{self.place.name}.*")
        ours = (p for p in beside if _BESIDE.fullmatch(p.name.removeprefix(self.place.name)))
        return [self.place] if self.kind == LOGS else [self.place, *ours]

    @cached_property
    def blocks(self) -> dict[int, int]:
        """Bytes on disk by inode: environments share most of their files with uv's cache."""
        found, paths = {}, []
        for part in self._parts:
            paths.append(str(part))
            for folder, folders, files in os.walk(part):
                paths += (f"{folder}/{name}" for name in (*folders, *files))
        for path in paths:
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                continue
            found[status.st_ino] = status.st_blocks * 512
        return found

    @contextmanager
    def _unused(self) -> Iterator[None]:
        if log := _LOG.fullmatch(self.place.name):
            if Path("/proc", log[1]).exists():
                raise BlockingIOError
            yield
        else:
            with locks.exclusive(use_lock(self.place)):
                os.utime(use_lock(self.place), (self.last_used, self.last_used))
                yield

    def _delete(self) -> None:
        if self.kind == LOGS:
            self.place.unlink(missing_ok=True)
            return
        if self.kind == UV:
            uv_cache.remove(self.place)
        else:
            remove(trash := self.place.with_suffix(".trash"))
            if self.place.exists():
                self.place.rename(trash)
            for part in self._parts:
                remove(part)
        use_lock(self.place).unlink()

    def remove(self, *, really: bool = True) -> bool:
        """False if a run is using it. Cut short anywhere, this leaves nothing that looks whole."""
        try:
            with self._unused():
                if really:
                    self._delete()
        except BlockingIOError:
            return False
        return True


def entries(folder: Path) -> Iterator[Item]:
    """Only what has a lock of ours, which comes before all else of an entry and goes after it."""
    for lock in folder.glob("*.use"):
        with suppress(FileNotFoundError):
            if _USE_LOCK.fullmatch(lock.name) and not (status := lock.stat()).st_size:
                yield Item(folder.name, lock.with_suffix(""), status.st_mtime)


def _logs(folder: Path) -> Iterator[Item]:
    """Other programs name their logs by time and process too. Ours start with a command."""
    for path in folder.glob("*.log"):
        with suppress(OSError):
            if _LOG.fullmatch(path.name):
                with path.open("rb") as file:
                    start = file.read(2)
                if start in (b"$ ", b""):
                    yield Item(LOGS, path, path.stat().st_mtime)


def _items(root: Path) -> Iterator[Item]:
    for folder in filter(os.path.isdir, root.glob("*")):
        if folder.name == LOGS:
            yield from _logs(folder)
        elif folder.name not in uv_cache.NAMES:
            with suppress(PermissionError):  # such as lost+found
                yield from entries(folder)
        elif uv_cache.is_ours(folder) and not folder.is_symlink():
            yield Item(UV, folder, use_lock(folder).stat().st_mtime)


@dataclass
class Report:
    size: int
    """Bytes that the cache holds afterwards."""
    removed: list[tuple[Item, int]] = field(default_factory=list)
    """Each with the bytes that its going freed."""
    in_use: list[Item] = field(default_factory=list)


def trim(root: Path, max_age: float | None, max_size: int | None, *, really: bool) -> Report:
    """`max_age` is in seconds. What killed runs left in the scratch folder always goes."""
    items = sorted(_items(root), key=lambda item: (item.kind != SCRATCH, item.last_used))
    holders = Counter(inode for item in items for inode in item.blocks)
    sizes = {inode: size for item in items for inode, size in item.blocks.items()}
    report, done = Report(sum(sizes.values())), set()
    uv = next((item for item in items if item.kind == UV), None)

    def take(item: Item) -> bool:
        done.add(item)
        if not item.remove(really=really):
            report.in_use.append(item)
            return False
        holders.subtract(item.blocks.keys())
        freed = sum(sizes[inode] for inode in item.blocks if not holders[inode])
        report.size -= freed
        report.removed.append((item, freed))
        return True

    for item in items:
        too_old = max_age is not None and time.time() - item.last_used >= max_age
        too_much = max_size is not None and report.size > max_size
        if item in done or not (too_old or too_much or item.kind == SCRATCH):
            continue
        # Or uv's links to an environment's files would keep all of its space taken.
        if take(item) and uv and uv not in done and not uv.blocks.keys().isdisjoint(item.blocks):
            take(uv)
    return report
