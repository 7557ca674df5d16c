"""Read and apply unified diffs, with no `patch` or `git` on the host and no fuzz."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from vllm_forge.errors import BuildError, RequestError
from vllm_forge.store.digest import value_sha256

MAX_BYTES = 32 << 20
_NO_FILE = "/dev/null"
_EPOCH = ("1970-01-01", "1969-12-31")
_HOW = "Make it with `git diff` or `git format-patch` at the top of vLLM's source."


@dataclass(frozen=True)
class Patch:
    name: str
    origin: Literal["forge", "user"]
    files: tuple[PatchedFile, ...]

    @property
    def paths(self) -> list[str]:
        """Every reading of its files' names: only the tree tells how many folders to drop."""
        names = (name for file in self.files for name in _names(file) if name)
        return [_below(name, level) for name in names for level in range(name.count("/") + 1)]

    @property
    def sha256(self) -> str:
        """Of the changes alone, so that a file's name, preamble and line ends do not count."""
        return value_sha256(
            [
                (_names(file), [(h.source_start, _side(h, "-"), _side(h, "+")) for h in file])
                for file in self.files
            ]
        )


def read(path: Path, origin: Literal["forge", "user"]) -> Patch:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path} is over {MAX_BYTES >> 20} MiB.", "Split the patch.")
        text = path.read_text(encoding="utf-8-sig")
        # Editors drop the last line's end, and the blank lines of context before it.
        files = tuple(PatchSet(text.rstrip("\n") + "\n" * 4))
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
    except (OSError, UnidiffParseError) as error:
        problem = str(error).strip()
        raise RequestError(f"Cannot read the patch {path}: {problem}", _HOW) from error
    if not files:
        raise RequestError(f"{path} holds no unified diff.", _HOW)
    for file in files:
        if file.is_binary_file:
            raise RequestError(f"{path} changes the binary file {file.path}.", "Patch text only.")
    return Patch(path.name, origin, files)


def _unquoted(name: str) -> str:
    """git and diff write a name with unusual characters as a C string."""
    if not name.startswith('"'):
        return name
    return os.fsdecode(os.fsencode(name[1:-1]).decode("unicode_escape").encode("latin-1"))


def _names(file: PatchedFile) -> tuple[str | None, str | None]:
    """The file before and after, or None where there is none. `diff -N` dates that one 1970."""
    before, after = (
        None if name == _NO_FILE or (date or "").startswith(_EPOCH) else _unquoted(name)
        for name, date in (
            (file.source_file, file.source_timestamp),
            (file.target_file, file.target_timestamp),
        )
    )
    return (
        _unquoted(file.source_file) if any(hunk.source_length for hunk in file) else before,
        _unquoted(file.target_file) if any(hunk.target_length for hunk in file) else after,
    )


def _below(name: str, level: int) -> str:
    return name.split("/", level)[-1]


def _level(patch: Patch, tree: Path) -> int:
    """How many leading folders to drop, as `patch -p` asks: the fewest with which all files fit."""
    pairs = [_names(file) for file in patch.files]
    if all((a or "a/").startswith("a/") and (b or "b/").startswith("b/") for a, b in pairs):
        return 1

    def fits(before: str | None, after: str | None, level: int) -> bool:
        names = [_below(name, level) for name in (before, after) if name]
        paths = [tree / name for name in names if not name.startswith(("/", "../"))]
        return any(path.is_file() if before else path.parent.is_dir() for path in paths)

    telling = [pair for pair in pairs if pair[0]] or pairs
    deepest = max(name.count("/") for pair in pairs for name in pair if name)
    return next((n for n in range(deepest + 1) if all(fits(*pair, n) for pair in telling)), 1)


def _side(hunk: Hunk, sign: str) -> list[str]:
    """The lines that the hunk expects (`-`) or leaves (`+`)."""
    lines: list[str] = []
    taken = False
    for line in hunk:
        if line.line_type == "\\":  # no newline at end of file
            if taken:
                lines[-1] = lines[-1].removesuffix("\n")
        elif taken := line.line_type in (sign, " "):
            lines.append(line.value)
    return lines


def _changed(lines: list[str], file: PatchedFile, patch: Patch, name: str | None) -> list[str]:
    """Each hunk goes to the place nearest its line number where all its lines match."""
    result: list[str] = []
    done = drift = 0
    for number, hunk in enumerate(file, 1):
        old = _side(hunk, "-")
        stated = hunk.source_start - 1 if old else hunk.source_start
        starts = range(done, len(lines) - len(old) + 1)
        places = [start for start in starts if lines[start : start + len(old)] == old]
        if not places:
            raise BuildError(
                f"Hunk {number} of {patch.name} does not match {name} "
                f"near line {hunk.source_start}.",
                "Rebase the patch on this release."
                if patch.origin == "user"
                else "That patch is ours. Keep your changes off its lines, on a listed release.",
            )
        _, start = min((abs(place - stated - drift), place) for place in places)
        result += lines[done:start] + _side(hunk, "+")
        done, drift = start + len(old), start - stated
    return result + lines[done:]


def apply(patch: Patch, tree: Path) -> None:
    def inside(name: str) -> Path:
        if not (tree / name).resolve().is_relative_to(tree.resolve()):
            raise RequestError(f"{patch.name} changes {name}, outside the source.", _HOW)
        return tree / name

    level = _level(patch, tree)
    for file in patch.files:
        old, new = (name and _below(name, level) for name in _names(file))
        header = str(file.patch_info or "")
        is_copy, is_move = (f"\n{word} from " in header for word in ("copy", "rename"))
        if old and new and not (is_copy or is_move):  # such as FILE.orig and FILE
            old = new = new if (tree / new).is_file() and not new.startswith("/") else old
        before, after = (inside(name) if name else None for name in (old, new))
        if before and not before.is_file():
            raise BuildError(f"{patch.name} changes {old}, which the source lacks.", _HOW)
        if after and after != before and after.exists():
            raise BuildError(f"{patch.name} adds {new}, which exists.", "Rebase the patch.")
        lines = []
        if before:
            with before.open(encoding="utf-8", errors="surrogateescape") as text:
                lines = text.readlines()
        changed = "".join(_changed(lines, file, patch, old or new))
        if after:
            after.parent.mkdir(parents=True, exist_ok=True)
            after.write_text(changed, encoding="utf-8", errors="surrogateescape")
        if before and before != after and not is_copy:
            before.unlink()
