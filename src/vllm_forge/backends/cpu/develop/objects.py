"""Keep a build folder true to its sources, where ninja would go by their dates alone.

ninja misses a linked file that comes back with an older date, a new header that hides another, and
all that CMake's scripts read. So what these affect is removed before it runs.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
from pathlib import Path

from vllm_forge.backends.cpu.develop import hook
from vllm_forge.backends.cpu.develop.loaded import Reads
from vllm_forge.backends.cpu.develop.state import State
from vllm_forge.envs.uv import Venv
from vllm_forge.store import files
from vllm_forge.store.digest import file_sha256

CONFIGURED, TRACE = "configured.json", "trace.txt"
_SEEN = "seen.json"


class Objects:
    def __init__(self, home: Path, build: Path, known: State, against: str) -> None:
        """Nothing is kept of a compile with another `against`."""
        self._home, self._build, self._known, self._against = home, build, known, against
        self._mirror = home / hook.MIRROR
        self._seen: dict[str, str] = {}
        self._started = 0

    def _users(self) -> dict[str, list[str]]:
        """Each file that a compiler has read, with the objects that came of it."""
        argv: list[str | Path] = [Venv(self._known.tools).bin / "ninja", "-t", "deps"]
        done = subprocess.run(argv, cwd=self._build, capture_output=True, check=False)
        users: dict[str, list[str]] = {}
        made = ""
        for line in os.fsdecode(done.stdout).splitlines():
            if line.startswith("    "):
                users.setdefault(line[4:], []).append(made)
            else:
                made = line.rpartition(": #deps")[0]
        return users

    def _named_in(self, name: str) -> set[str]:
        """The mirror's paths in one of CMake's outputs."""
        path = self._build / name
        text = os.fsdecode(path.read_bytes()) if path.exists() else ""
        named = re.findall(re.escape(str(self._mirror)) + r"""/[^\s;:,="'()<>]+""", text)
        return set(map(os.path.normpath, named))

    def _reads(self, users: dict[str, list[str]]) -> Reads:
        mirror, known = self._mirror, self._known
        prefix = self._home.parents[len(Path(hook.HOME).parts) - 1]
        fixed = (prefix, known.tools, *known.deps.values())
        ours = tuple(f"{form}/" for place in fixed for form in (place, place.resolve()))
        paths = set(users).union(
            *map(self._named_in, (TRACE, "build.ninja", "cmake_install.cmake"))
        )
        inside = {path for path in paths if path.startswith(f"{mirror}/")}
        outside = {path for path in paths if path.startswith("/") and not path.startswith(ours)}
        tops = {*hook.MIRRORED, *(Path(path).relative_to(mirror).parts[0] for path in inside)}
        return Reads(
            folders=sorted(str(mirror / top) for top in tops.difference(known.packages)),
            paths=sorted({*inside, *outside, str(mirror / "CMakeLists.txt")}),
            beside=sorted({str(mirror), *(str(Path(path).parent) for path in inside)}),
        )

    def _save(self) -> None:
        files.write(self._build / _SEEN, json.dumps([self._against, self._seen]))

    def remove_outdated(self) -> None:
        record = self._build / _SEEN
        against, before = json.loads(record.read_bytes()) if record.exists() else (None, {})
        if against != self._against:
            files.remove(self._build)
            self._build.mkdir()
        users = self._users()
        self._seen = {path: hook.signature(path) for path in self._reads(users).files(self._home)}
        changed = {path for path, _ in self._seen.items() ^ before.items()}
        new = {Path(path).name for path in self._seen.keys() - before.keys()}
        for path, made in users.items():
            if path in changed or path.rpartition("/")[2] in new:
                for name in made:
                    (self._build / name).unlink(missing_ok=True)
        if self._seen.keys() != before.keys() or changed - (users.keys() - self._named_in(TRACE)):
            (self._build / CONFIGURED).unlink(missing_ok=True)
        self._save()
        self._started = record.stat().st_ctime_ns

    def sources(self) -> tuple[Reads, dict[str, str]]:
        """What the compile has read. A file that has changed since its start has no hash."""
        reads, hashes = self._reads(self._users()), {}
        now = reads.files(self._home)
        for path in now:
            sha256, status = file_sha256(Path(path)), Path(path).stat()
            is_in_mirror = Path(path).resolve().is_relative_to(self._mirror.resolve())
            if is_in_mirror or (path not in self._seen and status.st_ctime_ns < self._started):
                self._seen[path] = hook.signature(path)
            hashes[path] = sha256 if self._seen.get(path) == hook.signature(path) else ""
        self._save()
        gone = (
            path
            for path in self._seen.keys() - now
            if path in reads.paths or Path(path).is_symlink()
        )
        return reads, hashes | dict.fromkeys(gone, "")
