"""Reuse a build folder for speed, so that what comes out of it equals a cold build's bytes.

Of an earlier build, only ninja's records stay, and the objects that still have the checksum that
they had when their compiler finished. CMake's cache and the libraries are always made again.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from vllm_forge.context import Context
from vllm_forge.store import inventory
from vllm_forge.store.digest import tree_files
from vllm_forge.store.sync import sync

BUILD = "build"
_JOURNAL = "objects.txt"
_RECORDS = (".ninja_log", ".ninja_deps")
GENERATED = ("csrc/cpu/cpu_attn_dispatch_generated.h",)
"""hooks.cmake keeps this only if the build writes the same text again."""
_COMPILED = re.compile(r"\[\d+/\d+\] Building \w+ object (.+)|FAILED: (?:\[code=\d+\] )?(.+?) *")


def _entry(build: Path, name: str) -> str:
    return f"{inventory.checksum_of(str(build / name), (build / name).lstat())} {name}"


def record(folder: Path, line: str) -> None:
    """Takes ninja's output. Away from a terminal, it names each step when the step has ended."""
    if found := _COMPILED.fullmatch(line):
        with suppress(OSError):  # an object that is not in the journal is compiled again
            if found[2]:
                (folder / BUILD / found[2]).unlink()
                return
            entry = _entry(folder / BUILD, found[1])
            with (folder / _JOURNAL).open("a", encoding="utf-8") as journal:
                print(entry, file=journal)


def _shadows_a_header(folder: Path, trees: Mapping[str, Path]) -> bool:
    """ninja does not notice a new file that an #include would find before the one it found."""
    records = folder / BUILD / ".ninja_deps"
    included = records.read_bytes() if records.exists() else b""
    return bool(included) and any(
        f"/{Path(name).name}".encode(errors="replace") in included
        for place, source in trees.items()
        for name in set(tree_files(source)).difference(tree_files(folder / place))
        if not name.endswith(".py")
    )


def _clear(folder: Path, trees: Mapping[str, Path], rewritten: Sequence[str]) -> None:
    build, journal = folder / BUILD, folder / _JOURNAL
    usable = journal.exists() and not _shadows_a_header(folder, trees)
    recorded = set(journal.read_text("utf-8", "replace").splitlines()) if usable else set()
    kept = []
    for name, _ in list(inventory.walk(str(build))):
        if name.endswith((".o", ".gch")):
            if (entry := _entry(build, name)) in recorded:
                kept.append(entry)
                continue
        elif name in _RECORDS or any(fnmatchcase(name, pattern) for pattern in rewritten):
            continue
        (build / name).unlink()
    journal.write_text("".join(f"{entry}\n" for entry in kept), encoding="utf-8")


@contextmanager
def build_folder(
    ctx: Context, folder: Path, trees: Mapping[str, Path], rewritten: Sequence[str]
) -> Iterator[None]:
    """`trees` are copied into it by name. `rewritten` has the patterns of further files to keep."""
    with ctx.store.locked(folder):
        for place in (BUILD, *trees):
            (folder / place).mkdir(parents=True, exist_ok=True)
        _clear(folder, trees, rewritten)
        for place, source in trees.items():
            sync(source, folder / place, GENERATED)
        yield
