"""Our copy of a user's source: its own files, no links, and nothing that vllm-forge wrote."""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_forge import settings
from vllm_forge.context import Context
from vllm_forge.errors import RequestError
from vllm_forge.sources import archive, outputs
from vllm_forge.sources.names import readable
from vllm_forge.sources.selection import RECORD, Record, Selection
from vllm_forge.store import inventory
from vllm_forge.store.digest import file_sha256

_NEVER = re.compile(r"__pycache__|\.git")


@dataclass
class Walk:
    """The files of a source, also those behind links."""

    top: Path
    shown: str
    """What the user calls the source."""
    cache: Path
    on_disk: bool = False
    """The user's own folder may link to other places. An archive or a repository may not."""
    selection: Selection | None = None
    """Without one, every file belongs to the source."""
    chosen: Collection[str] | None = None
    """The only files and folders to take."""

    files: list[str] = field(default_factory=list, init=False)
    ours: list[str] = field(default_factory=list, init=False)
    """What was left out because it is vllm-forge's own."""
    links: dict[str, str] = field(default_factory=dict, init=False)
    """Each link to another folder of the source, with that folder."""
    record: Record = field(default_factory=Record, init=False)

    def __post_init__(self) -> None:
        self.top = self.top.resolve()
        if self.top == self.cache:
            raise RequestError(
                f"{self.shown} is both a source and the cache.",
                "Give the cache a folder of its own with VLLM_FORGE_CACHE.",
            )
        self._chosen = {name.rstrip("/") for name in self.chosen or ()}
        self._above = {
            name[: cut.start()] for name in self._chosen for cut in re.finditer("/", name)
        }
        self._count, self._linked = 0, list[str]()
        try:
            self._folder("", (self.top,), whole=self.chosen is None)
            if self.selection:
                self.files += self.selection.needed(self.files, self.shown)
                self.record = self.selection.record(sorted(self.files), self._linked)
        except PermissionError as error:
            raise RequestError(
                f"You have no permission to read {readable(error.filename)}.",
                "Correct its permissions, or move it out of the source.",
            ) from error
        self.files.sort()

    def _folder(self, prefix: str, trail: tuple[Path, ...], whole: bool) -> None:
        """`trail` has the real places of this folder and of those that led to it."""
        with os.scandir(folder := trail[-1]) as found:
            entries = {entry.name: entry for entry in found}
        if prefix and (folder == self.cache or outputs.is_output(folder, entries)):
            self.ours.append(prefix[:-1])
            return
        ours = outputs.among(folder, entries)
        inside = str(folder.relative_to(self.top)) if folder.is_relative_to(self.top) else prefix
        for base, entry in sorted(entries.items()):
            name = prefix + base
            taken = not _NEVER.fullmatch(base) if whole else name in self._chosen
            if not (taken or name in self._above):
                continue
            if self._skips(name, f"{inside}/{base}" if prefix else base, entry):
                continue
            self._count += 1
            if self._count > archive.MAX_FILES:
                raise RequestError(
                    f"{self.shown} has more than {archive.MAX_FILES:,} files, "
                    f"and {readable(name)} is among the last that were read.",
                    "Move build output, environments and links to large folders out of it.",
                )
            real = folder / base
            if entry.is_symlink() and base not in ours:
                real = self._target(name, real, trail)
            if base in ours or real.name == settings.FILE_NAME:
                self.ours.append(name)
            elif entry.is_dir():
                self._linked += [name] * entry.is_symlink()
                self._folder(f"{name}/", (*trail, real), whole=taken)
            elif taken and entry.is_file():
                (self.ours if outputs.is_bundle(entry.path) else self.files).append(name)

    def _skips(self, name: str, real: str, entry: os.DirEntry[str]) -> bool:
        if entry.is_symlink() and entry.name.startswith(".#"):  # Emacs has the file open
            return True
        if not self.selection:
            return False
        leads_nowhere = entry.is_symlink() and not Path(entry).exists()
        kinds = (False, True) if leads_nowhere else (entry.is_dir(),)
        return not all(self.selection.takes(name, real, is_folder) for is_folder in kinds)

    def _target(self, name: str, link: Path, trail: tuple[Path, ...]) -> Path:
        real = Path(os.path.realpath(link))
        if not (self.on_disk or real.is_relative_to(self.top)):
            problem = "is outside the source"
        elif not link.exists():
            problem = "does not exist"
        elif any(folder.is_relative_to(real) for folder in trail):
            problem = "holds the link itself"
        else:
            if real.is_dir() and real.is_relative_to(self.top):
                self.links[name] = str(real.relative_to(self.top))
            return real
        raise RequestError(
            f"In {self.shown}, {readable(name)} is a link to {readable(link.readlink())}, "
            f"which {problem}.",
            "Put the real files in the link's place, or delete the link.",
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(readable, names[:5])) + (", ..." if names[5:] else "")


def take(ctx: Context, walk: Walk) -> tuple[Path, dict[str, str]]:
    """The copy, and the hash of each file in it."""
    if walk.ours:
        listed = _some(walk.ours)
        ctx.reporter.note(f"left out of {walk.shown} as settings, output or a cache: {listed}")
    if walk.selection and walk.selection.ignored and not walk.selection.is_checkout:
        listed = _some(list(walk.selection.ignored))
        ctx.reporter.note(f"left out of {walk.shown} as ignored or left over: {listed}")
    top = walk.top
    hashes = {file: file_sha256(top / file) for file in walk.files}
    executable = [file for file in hashes if (top / file).stat().st_mode & stat.S_IXUSR]

    def make(out: Path) -> None:
        for file, sha256 in hashes.items():
            (out / file).parent.mkdir(parents=True, exist_ok=True)
            if file_sha256(Path(shutil.copy(top / file, out / file))) != sha256:
                raise RequestError(
                    f"{readable(top / file)} changed while it was read.", "Run again."
                )
        if walk.record != Record():
            (out / RECORD).write_text(walk.record.text, encoding="ascii")

    return ctx.store.entry("snapshots", [hashes, executable, walk.record.text], make), hashes


def copy_linked_folders(ctx: Context, tree: Path, shown: str) -> None:
    """In a tree of our own, put a copy in place of each link to a folder, which `sync` drops."""
    links = [
        name
        for name, entry in inventory.walk(str(tree))
        if entry.is_symlink() and Path(entry).is_dir()
    ]
    if not links:
        return
    copy, _ = take(ctx, Walk(tree, shown, ctx.store.root, chosen=links))
    for name in links:
        (tree / name).unlink()
    shutil.copytree(copy, tree, dirs_exist_ok=True)
