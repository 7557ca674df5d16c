"""The libraries that `import vllm` loads, and the content of all that they were compiled from."""

from __future__ import annotations

import filecmp
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_forge.backends.cpu.compile import reuse
from vllm_forge.backends.cpu.develop import hook
from vllm_forge.store import files
from vllm_forge.store.digest import file_sha256

FOLDER, RECORD = "kernels", "kernels.json"
LEFTOVER = re.compile(r"(.*/)?(\.[^/]*|#[^/]*#|[^/]*(~|\.bak|\.orig|\.rej))")
"""What editors and `patch` leave beside a file."""
_HEADER = re.compile(r".*\.(h|hh|hpp|hxx|inc|inl)")


@dataclass(frozen=True)
class Reads:
    """What a compile is known to read, by paths in the mirror or outside the environment."""

    folders: list[str]
    """Any file in these counts, since a script may read it, or a pattern may match it."""
    paths: list[str]
    beside: list[str]
    """A new header directly in one of these could hide another."""

    def files(self, home: Path) -> set[str]:
        found = {entry.path for folder in self.folders for entry in hook.walk(folder)}
        near = (str(path) for folder in self.beside for path in Path(folder).glob("*"))
        found.update(filter(_HEADER.fullmatch, near))
        found = {path for path in found if not LEFTOVER.fullmatch(path)}.union(self.paths)
        found -= {str(home / hook.MIRROR / name) for name in reuse.GENERATED}
        return {path for path in found if Path(path).is_file()}


@dataclass(frozen=True)
class Loaded:
    key: str
    """A hash of the options of the compile."""
    environment: str
    tuning: tuple[str, ...]
    reads: Reads
    hashes: dict[str, str]
    """Empty for a file that changed during the compile."""
    libraries: tuple[str, ...]

    def changed(self, home: Path) -> list[str]:
        """The files that are new, gone or different."""
        now = {path: file_sha256(Path(path)) for path in self.reads.files(home)}
        lost = (home / FOLDER / name for name in self.libraries)
        differing = {path for path, _ in now.items() ^ self.hashes.items()}
        return sorted(differing) + [str(path) for path in lost if not path.exists()]

    def publish(self, home: Path, built: Mapping[str, Path]) -> None:
        """As copies, which a later compile that fails halfway does not touch."""
        (home / RECORD).unlink(missing_ok=True)
        wanted = {home / FOLDER / name: library for name, library in built.items()}
        held = set(map(Path, hook.walk(str(home / FOLDER))))
        files.remove_listed(held - wanted.keys(), home / FOLDER)
        for copy, library in wanted.items():
            if not (copy in held and filecmp.cmp(library, copy, shallow=False)):
                files.write(copy, library)
                shutil.copymode(library, copy)
        files.write(home / RECORD, json.dumps(asdict(self)))


def read(home: Path) -> Loaded | None:
    try:
        found = json.loads((home / RECORD).read_bytes())
        return Loaded(**found | {"reads": Reads(**found["reads"])})
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None
