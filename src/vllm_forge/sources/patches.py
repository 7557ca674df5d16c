"""Read and apply unified diffs, with no `patch` or `git` on the host and no fuzz."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from vllm_forge.errors import BuildError, RequestError
from vllm_forge.store.digest import value_sha256

MAX_BYTES = 32 << 20
_NO_FILE = "/dev/null"
_HOW = "Make it with `git diff` or `git format-patch` at the top of vLLM's source."


@dataclass(frozen=True)
class Patch:
    name: str
    origin: Literal["forge", "user"]
    files: tuple[PatchedFile, ...]

    @property
    def paths(self) -> list[str]:
        return [name for file in self.files for name in _names(file) if name]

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
        files = tuple(PatchSet(text if text.endswith("\n") else text + "\n"))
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


def _names(file: PatchedFile) -> tuple[str | None, str | None]:
    """The file before and after, without the first folder, as `patch -p1` reads them."""
    before, after = (
        None if name == _NO_FILE else name.strip('"').split("/", 1)[-1]
        for name in (file.source_file, file.target_file)
    )
    return before, after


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


def _changed(lines: list[str], file: PatchedFile, patch: Patch) -> list[str]:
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
                f"Hunk {number} of {patch.name} does not match {file.path} "
                f"near line {hunk.source_start}.",
                "Rebase the patch on this release."
                if patch.origin == "user"
                else "That patch is ours. Keep your own patches off the lines that it changes.",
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

    for file in patch.files:
        before, after = (name and inside(name) for name in _names(file))
        if before and not before.is_file():
            raise BuildError(f"{patch.name} changes {file.path}, which the source lacks.", _HOW)
        if after and after != before and after.exists():
            raise BuildError(f"{patch.name} adds {file.path}, which exists.", "Rebase the patch.")
        lines = []
        if before:
            with before.open(encoding="utf-8", errors="surrogateescape") as text:
                lines = text.readlines()
        changed = "".join(_changed(lines, file, patch))
        if after:
            after.parent.mkdir(parents=True, exist_ok=True)
            after.write_text(changed, encoding="utf-8", errors="surrogateescape")
        if before and before != after:
            before.unlink()
