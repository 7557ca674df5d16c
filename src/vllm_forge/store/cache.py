"""The cache. A stage's output lives under a hash of its inputs, and counts once it is whole."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_forge.errors import DownloadError
from vllm_forge.reporter import Reporter
from vllm_forge.store.digest import value_sha256


@dataclass(frozen=True)
class Supply:
    """What an open bundle offers in place of the network."""

    folder: Path
    files: Mapping[str, str]
    """The sha256 of each file in `folder`."""
    lock: str


class Store:
    def __init__(self, root: Path, reporter: Reporter, *, offline: bool = False) -> None:
        self.root = root
        self.offline = offline
        self.supply: Supply | None = None
        self._reporter = reporter

    def need_network(self, what: str) -> None:
        if self.supply:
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
        return self.root / kind / value_sha256(inputs)[:20]

    def has(self, kind: str, inputs: object) -> bool:
        return _whole(self.place(kind, inputs))

    def entry(self, kind: str, inputs: object, make: Callable[[Path], object]) -> Path:
        """The folder for `inputs`, which `make` fills unless an earlier run has.

        Environments hold their own path, so an entry cannot be made elsewhere and moved in. A
        marker, written last, makes it appear at once instead.
        """
        folder = self.place(kind, inputs)
        if _whole(folder):
            return folder
        with self.locked(folder):
            if not _whole(folder):
                _marker(folder).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    make(folder)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                _marker(folder).touch()
        return folder

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Keep other runs away from `path`."""
        from filelock import FileLock, Timeout  # slow to import, and a refusal needs no lock

        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(path.name + ".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self._reporter.note(f"waiting for another run that is using {path}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's disk, which is roomier than many a /tmp."""
        parent = self.root / "tmp"
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            yield Path(folder)


def _marker(folder: Path) -> Path:
    return folder.with_name(folder.name + ".whole")


def _whole(folder: Path) -> bool:
    return _marker(folder).exists() and folder.is_dir()
