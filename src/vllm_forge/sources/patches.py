"""Apply a patch exactly as `git apply` does, or refuse it.

The applier is our own: it runs before any toolchain is there, on hosts and bundles without git.
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from vllm_forge.errors import BuildError, RequestError
from vllm_forge.sources import diffs, hunks, prefixes
from vllm_forge.sources.diffs import LINK, Change
from vllm_forge.sources.names import readable
from vllm_forge.store.digest import value_sha256

MAX_BYTES = 32 << 20
PULL = "The change of pull request {} at commit {}"
"""The first line of a patch that we made."""
_GIT_FOLDER = re.compile(r"(?i)(^|[/\\])(\.git|git~1)[. ]*($|[/\\:])")
"""With the names that it has on other file systems."""
_HOW = "Make it with `git diff` or `git format-patch` at the top of vLLM's source."
_REBASE = "Rebase the patch on this release."


@dataclass(frozen=True)
class Patch:
    name: str
    origin: Literal["forge", "user"]
    changes: list[Change]
    pull: tuple[int, str] | None = None
    """The number and the commit of its pull request."""

    @property
    def paths(self) -> list[str]:
        """Every reading of its files' names: only the tree tells how many folders to drop."""
        names = (name for change in self.changes for name in (change.old, change.new) if name)
        return [prefixes.below(name, n) for name in names for n in range(name.count("/") + 1)]

    @property
    def sha256(self) -> str:
        """Of the changes alone, so that a file's name, its preamble and its editor do not count.

        It is part of wheels' versions, so its value for plain changes must never change.
        """
        values: list[object] = []
        for change, prefixed in zip(self.changes, prefixes.prefixed(self.changes), strict=True):
            sides = [(hunk.start, hunk.side("-"), hunk.side("+")) for hunk in change.hunks]
            more = (
                change.verb and (change.verb, change.commit, change.no_prefix),
                change.mode,
                change.no_prefix and not prefixed and prefixes.are_a_and_b(change.old, change.new),
            )
            values.append(((change.old, change.new), sides, *(more if any(more) else ())))
        return value_sha256([*values, *(self.pull or ())])

    @property
    def key(self) -> str:
        """Of all that `apply` reads. Patches that act differently can have the same `sha256`."""
        return value_sha256([asdict(change) for change in self.changes])


def read(path: Path, origin: Literal["forge", "user"]) -> Patch:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path} is over {MAX_BYTES >> 20} MiB.", "Split the patch.")
        changes = diffs.Reader(text := path.read_bytes().decode("utf-8-sig")).changes()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(
            f"Line {line} of {path} is not UTF-8 text.", "Save it as UTF-8."
        ) from error
    except OSError as error:
        raise RequestError(f"Cannot read the patch {path}: {error}", _HOW) from error
    except diffs.Unreadable as error:
        advice = f"{_HOW} For a change that is not text, use --source with a changed checkout."
        raise RequestError(f"Cannot read the patch {path}: {error}", advice) from error
    if not changes:
        raise RequestError(f"{path} holds no unified diff.", _HOW)
    if found := re.match(PULL.format("([0-9]{1,9})", "([0-9a-f]{40})"), text):
        return Patch(f"pull request {found[1]}", origin, changes, (int(found[1]), found[2]))
    return Patch(readable(path.name), origin, changes)


class _File(NamedTuple):
    text: str
    mode: int


class _Draft:
    """The tree as the patch would leave it. Nothing is written until all of the patch fits."""

    def __init__(self, patch: Patch, tree: Path, level: int) -> None:
        self.patch, self.tree = patch, tree
        self.files: dict[Path, _File | None] = {}
        self.last: dict[Path, str] = {}
        levels = (1 if prefixed else level for prefixed in prefixes.prefixed(patch.changes))
        named = [(c, *_paths(c, n)) for c, n in zip(patch.changes, levels, strict=True)]
        for _, group in groupby(named, lambda each: each[0].commit):
            # A copy or a rename starts from the file as it was before the commit.
            commit = list(group)
            sources = {old: self.get(old) for change, old, _ in commit if old and change.verb}
            self.files |= {
                old: None for change, old, _ in commit if old and change.verb == "rename"
            }
            for change, old, new in commit:
                self.change(change, old, new, sources.get(old) if old and change.verb else None)
        for path in filter(self.get, self.last):
            inner = (each.relative_to(tree) for each in (tree / path).rglob("*"))
            if other := next(filter(self.get, [*path.parents, *inner]), None):
                raise BuildError(
                    f"{self.last[path]} adds {path}, but {other} is in the way.", _REBASE
                )

    def on_disk(self, path: Path) -> _File | None:
        file = self.tree / path
        if ".." in path.parts or any((self.tree / up).is_symlink() for up in path.parents[:-1]):
            return None
        if file.is_symlink():
            return _File(os.readlink(file), LINK)  # noqa: PTH115, as a Path would drop "./"
        if file.is_file():
            return _File(file.read_bytes().decode(errors="surrogateescape"), file.stat().st_mode)
        return None

    def get(self, path: Path) -> _File | None:
        return self.files[path] if path in self.files else self.on_disk(path)

    def change(
        self, change: Change, old: Path | None, new: Path | None, file: _File | None
    ) -> None:
        where = f"Line {change.line} of {self.patch.name}"
        if old and new and not change.verb:  # such as FILE.orig and FILE
            old = new = new if self.get(new) else old
        for path in filter(None, (old, new)):
            if ".." in path.parts or _GIT_FOLDER.search(str(path)):
                raise RequestError(f"{where} changes {path}, outside the source.", _HOW)
        if old and not file:
            if not (file := self.get(old)):
                raise BuildError(f"{where} changes {old}, which the source lacks.", _HOW)
            if change.verb != "copy":
                self.files[old] = None
        if file and (change.hunks or change.mode) and (file.mode == LINK) != change.was_link:
            raise BuildError(f"{where} and the source differ on whether {old} is a link.", _REBASE)
        text, mode = file or ("", 0o644)
        # Ours have little context, so that they fit many releases.
        held = self.patch.origin == "user"
        text = hunks.changed(
            text, change.hunks, self.patch.name, str(old or new), held_to_ends=held
        )
        if not new:
            if text:
                raise BuildError(f"{where} deletes {old}, which has more lines here.", _REBASE)
            return
        if self.get(new):
            raise BuildError(f"{where} adds {new}, which exists.", _REBASE)
        mode = change.mode or mode
        if mode == LINK and not _stays_inside(new, text):
            raise RequestError(f"{where} links {new} to {text!r}, outside the source.", _HOW)
        if mode == LINK and new.name.lower() == ".gitmodules":
            raise RequestError(f"{where} makes {new} a link, which git forbids.", _HOW)
        self.files[new], self.last[new] = _File(text, mode), where

    def write(self) -> None:
        for path in list(filter(self.on_disk, self.files)):
            (self.tree / path).unlink()
            with suppress(OSError):  # as git does, remove the folders that are now empty
                for folder in () if self.files[path] else path.parents[:-1]:
                    (self.tree / folder).rmdir()
        for path, file in self.files.items():
            if not file:
                continue
            target = self.tree / path
            if target.is_dir():  # holds no files
                shutil.rmtree(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.mode == LINK:
                target.symlink_to(file.text)
            else:
                target.write_bytes(file.text.encode(errors="surrogateescape"))
                target.chmod(0o755 if file.mode & 0o100 else 0o644)


def _paths(change: Change, level: int) -> tuple[Path | None, Path | None]:
    old, new = (Path(prefixes.below(n, level)) if n else None for n in (change.old, change.new))
    return old, new


def _stays_inside(link: Path, target: str) -> bool:
    """`..` may only lead the target: after another link, it could go anywhere."""
    parts = Path(target).parts
    ups = parts.count("..")
    return (
        diffs.is_name(target)
        and target[0] != "/"
        and ups < len(link.parts)
        and ".." not in parts[ups:]
    )


def apply(patch: Patch, tree: Path) -> None:
    level, *deeper = prefixes.levels(patch.changes, tree, patch.name)
    draft = _Draft(patch, tree, level)
    for other in deeper:
        with suppress(BuildError):
            if _Draft(patch, tree, other).files != draft.files:
                raise prefixes.unclear(patch.changes[0], patch.name)
    draft.write()
