"""Take from the cache what has gone unused the longest, but nothing that a run is using."""

from __future__ import annotations

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vllm_forge.store import locks
from vllm_forge.store.files import remove

SCRATCH, UV, LOGS = "tmp", "uv", "logs"
_OURS = re.compile(r"[0-9a-f]{20}(?=\.\w+$|$)")
_LOG = re.compile(r"\d{8}-\d{6}-(\d+)\.log")


def use_lock(place: Path) -> Path:
    """Every run that uses `place` shares this lock. The file's date is that of the last use."""
    return place.with_name(place.name + ".use")


@dataclass(eq=False)
class Item:
    """A folder with its marker, inventory and locks; or a log."""

    kind: str
    place: Path
    last_used: float

    @property
    def _beside(self) -> list[Path]:
        return list(self.place.parent.glob(f"{self.place.name}.*"))

    @cached_property
    def blocks(self) -> dict[int, int]:
        """Bytes on disk by inode: environments share most of their files with uv's cache."""
        found, paths = {}, [str(path) for path in (self.place, *self._beside)]
        for folder, folders, files in os.walk(self.place):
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

    def remove(self, *, really: bool = True) -> bool:
        """False if a run is using it. Cut short anywhere, this leaves nothing that looks whole."""
        try:
            with self._unused():
                if really:
                    trash = self.place.with_name(self.place.name + ".trash")
                    remove(trash)
                    if self.place.exists():
                        self.place.rename(trash)
                    for path in sorted(self._beside, key=lambda path: path.suffix == ".use"):
                        remove(path)
        except BlockingIOError:
            return False
        return True


def entries(folder: Path) -> Iterator[Item]:
    """Only what has both our kind of name and a lock of ours, in case the folder is shared."""
    dates: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for path in folder.iterdir():
        if (name := _OURS.match(path.name)) and path.suffix in (".use", ".lock"):
            try:
                dates[name[0]][path.suffix] = path.stat().st_mtime
            except FileNotFoundError:
                continue
    for name_of_entry, by_suffix in dates.items():
        yield Item(folder.name, folder / name_of_entry, max(by_suffix.values()))


def _items(root: Path) -> Iterator[Item]:
    for folder in filter(Path.is_dir, root.glob("*")):
        if folder.name == LOGS:
            logs = (path for path in folder.iterdir() if _LOG.fullmatch(path.name))
            yield from (Item(LOGS, path, path.stat().st_mtime) for path in logs)
        elif folder.name != UV:
            yield from entries(folder)
        elif (folder / "CACHEDIR.TAG").exists() and not folder.is_symlink():
            dated = use_lock(folder) if use_lock(folder).exists() else folder
            yield Item(UV, folder, dated.stat().st_mtime)


@dataclass
class Outcome:
    size: int
    """Bytes that the cache holds afterwards."""
    removed: list[tuple[Item, int]] = field(default_factory=list)
    """Each with the bytes that its going freed."""
    in_use: list[Item] = field(default_factory=list)


def trim(root: Path, max_age: float | None, max_size: int | None, *, really: bool) -> Outcome:
    """`max_age` is in seconds. What killed runs left in the scratch folder always goes."""
    items = sorted(_items(root), key=lambda item: (item.kind != SCRATCH, item.last_used))
    holders = Counter(inode for item in items for inode in item.blocks)
    sizes = {inode: size for item in items for inode, size in item.blocks.items()}
    outcome, done = Outcome(sum(sizes.values())), set()
    uv = next((item for item in items if item.kind == UV), None)

    def take(item: Item) -> bool:
        done.add(item)
        if not item.remove(really=really):
            outcome.in_use.append(item)
            return False
        holders.subtract(item.blocks.keys())
        freed = sum(sizes[inode] for inode in item.blocks if not holders[inode])
        outcome.size -= freed
        outcome.removed.append((item, freed))
        return True

    for item in items:
        too_old = max_age is not None and time.time() - item.last_used >= max_age
        too_much = max_size is not None and outcome.size > max_size
        if item in done or not (too_old or too_much or item.kind == SCRATCH):
            continue
        # Or uv's links to an environment's files would keep all of its space taken.
        if take(item) and uv and uv not in done and not uv.blocks.keys().isdisjoint(item.blocks):
            take(uv)
    return outcome
