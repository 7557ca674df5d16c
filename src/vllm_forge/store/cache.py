"""The cache. A stage's output lives under a hash of its inputs, and counts once it is whole."""

from __future__ import annotations

import fcntl
import os
import secrets
import shutil
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import get_ident

from vllm_forge.errors import DownloadError
from vllm_forge.reporter import Reporter
from vllm_forge.store import inventory, locks, trim, uv_cache
from vllm_forge.store.digest import file_sha256, toolkit_sha256, value_sha256

_WITHOUT_OUR_CODE = frozenset(
    {"downloads", "deps", "bundles", "snapshots", "conda", "venvs", "torch", "emulated"}
    | {"references", "hosts", "answers", "repositories", "builds", "results"}
)
"""The kinds that hold what others made, or that change from run to run. The key of every other kind
includes the toolkit itself, so that no upgrade takes what an earlier release worked out."""


@dataclass(frozen=True)
class BundleFiles:
    """What an open bundle offers in place of the network."""

    folder: Path
    files: Mapping[str, str]
    """The sha256 of each file in `folder`."""
    lock: str


class Store:
    def __init__(self, root: Path, reporter: Reporter, *, offline: bool = False) -> None:
        self.root = root.resolve()  # compilers resolve links, and must meet the paths that we hide
        self.offline = offline
        self.bundle: BundleFiles | None = None
        self.private_wheels: dict[str, Path] = {}
        """Those that no index has, by their sha256."""
        self._reporter = reporter
        self._in_use: dict[Path, int] = {}
        self._intact: set[Path] = set()
        self._taken: dict[int, list[Path]] = defaultdict(list)
        """By thread."""
        weakref.finalize(self, _close, self._in_use)

    def offer(self, wheels: Iterable[Path]) -> None:
        self.private_wheels |= {file_sha256(path): path for path in wheels}

    def need_network(self, what: str) -> None:
        if self.bundle:
            raise DownloadError(
                f"The bundle does not hold {what}.", "Make it again with this build's options."
            )
        if self.offline:
            raise DownloadError(
                f"The cache does not hold {what}, and --offline forbids fetching it.",
                "Run `env` with this build's options while online, or use a bundle.",
            )

    def remember(self, key: object, text: str) -> None:
        """Keep an answer of the network's, for `recall` when it is out of reach."""
        with self.scratch() as scratch:
            (scratch / "answer").write_text(text, encoding="utf-8")
            (self.root / "answers").mkdir(exist_ok=True)
            (scratch / "answer").replace(self.place("answers", key))

    def recall(self, key: object) -> str | None:
        path = self.place("answers", key)
        return path.read_text(encoding="utf-8") if path.exists() else None

    def place(self, kind: str, inputs: object) -> Path:
        if kind not in _WITHOUT_OUR_CODE:
            inputs = [inputs, toolkit_sha256()]
        return (self.root / kind).resolve() / value_sha256(inputs)[:20]

    def use(self, place: Path) -> None:
        """Keep `clean` away from `place` until this run ends."""
        if place not in self._in_use:
            place.parent.mkdir(parents=True, exist_ok=True)
            self._in_use[place] = locks.acquire(locks.use_lock(place), fcntl.LOCK_SH)
            os.utime(self._in_use[place])

    def for_uv(self) -> Path:
        """uv's cache. One that we did not start gets no lock of ours, so `clean` leaves it."""
        folder = uv_cache.place(self.root)
        if uv_cache.is_new(folder) or uv_cache.is_ours(folder):
            self.use(folder)
        return folder

    def has(self, kind: str, inputs: object) -> bool:
        """For a forecast. It writes nothing, and does not look for damage."""
        return _whole(self.place(kind, inputs))

    def find(self, kind: str, inputs: object, *, environment: bool = False) -> Path | None:
        """The folder for `inputs`, if an earlier run has made it and it is still as it was made.

        An `environment` holds its own path, so it cannot move, and programs may add files to it.
        """
        folder = self.place(kind, inputs)
        if not _whole(folder):
            return None
        self.use(folder)
        return folder if self._check(folder, environment) else None

    def entry(
        self,
        kind: str,
        inputs: object,
        make: Callable[[Path], object],
        *,
        environment: bool = False,
    ) -> Path:
        """As `find`, but `make` fills the folder if need be.

        An environment cannot be made elsewhere and moved in. A marker, written last, makes an entry
        appear at once instead.
        """
        self._taken[get_ident()].append(folder := self.place(kind, inputs))
        if self.find(kind, inputs, environment=environment):
            return folder
        with self.locked(folder):
            if not _whole(folder):
                _marker(folder).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    make(folder)
                    inventory.take(folder).save(folder)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                _marker(folder).touch()
                self._intact.add(folder)
        return folder

    def _check(self, folder: Path, environment: bool) -> bool:
        """A damaged entry loses its marker, so that it is made again."""
        if folder in self._intact:
            return _whole(folder)
        with suppress(OSError):  # another run may be making it again
            if _whole(folder) and not _damage(folder, environment):
                self._intact.add(folder)
                return True
        with self.locked(folder):
            if _whole(folder) and (damage := _damage(folder, environment)):
                self._reporter.warn(f"making {folder} again: {damage}")
                _marker(folder).unlink()
            return _whole(folder)

    @contextmanager
    def discarding_on(self, error: type[Exception]) -> Iterator[None]:
        """If the block raises `error`, the next run makes its entries again."""
        start = len(taken := self._taken[get_ident()])
        try:
            yield
        except error:
            for folder in taken[start:]:
                _marker(folder).unlink(missing_ok=True)
            raise

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Keep other runs away from `path`."""
        self.use(path)
        with locks.exclusive(path.with_name(path.name + ".lock"), lambda: self.say_waiting(path)):
            yield

    def say_waiting(self, path: Path) -> None:
        self._reporter.note(f"waiting for another run that is using {path}")

    @contextmanager
    def reusing(self, folder: Path) -> Iterator[None]:
        """Lock a folder that changes from run to run. It is removed unless it is as a run left it.

        A run that fails or is interrupted has stopped its children, so its work is kept.
        """
        with self.locked(folder):
            before = inventory.read(folder)
            if folder.exists() and (not before or _damage(folder, environment=False)):
                self._reporter.warn(f"starting {folder} afresh: it is not as the last run left it")
                shutil.rmtree(folder)
            inventory.record_of(folder).unlink(missing_ok=True)
            try:
                yield
            finally:
                with suppress(OSError):  # a full disk, or the folder has done its job
                    inventory.take(folder, before).save(folder)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's disk, which is roomier than many a /tmp."""
        folder = (self.root / trim.SCRATCH).resolve() / secrets.token_hex(10)
        folder.parent.mkdir(parents=True, exist_ok=True)
        for left in trim.entries(folder.parent):  # by a run that was killed
            with suppress(OSError):
                left.remove()
        with locks.exclusive(locks.use_lock(folder), lambda: None):
            try:
                folder.mkdir(mode=0o700)
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
                locks.use_lock(folder).unlink()


def _close(descriptors: Mapping[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


def _marker(folder: Path) -> Path:
    return folder.with_name(folder.name + ".whole")


def _whole(folder: Path) -> bool:
    return _marker(folder).exists() and folder.is_dir()


def _damage(folder: Path, environment: bool) -> str | None:
    if not (before := inventory.read(folder)):
        return "its list of files is missing or damaged"
    if environment and before.place != str(folder):
        return "it was moved"
    altered, added = inventory.changes(folder, before)
    changed = altered if environment else altered + added
    return f"{changed[0]} has changed" if changed else None
