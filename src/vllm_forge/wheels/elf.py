"""Read what a shared library asks of the system, and change where its symbols come from."""

from __future__ import annotations

import math
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

MAGIC = b"\x7fELF"
_ARCHES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
_ANY_VERSION = 1
_VISIBILITY_AT, _PROTECTED = 5, b"\x03"  # st_other in an Elf64_Sym


@dataclass(frozen=True)
class Library:
    arch: str
    page_size: int
    """The largest that its segments are aligned for."""
    needed: tuple[str, ...]
    search_paths: tuple[str, ...]
    imports: dict[str, str]
    """Undefined symbols, each with the version it needs or with an empty string."""


def _open(file: BinaryIO) -> ELFFile:
    from elftools.elf.elffile import ELFFile  # slow to import, and a stored verdict needs none

    return ELFFile(file)


def _section(elf: ELFFile, kind: str) -> Any:
    return next(elf.iter_sections(kind), None)


def _imports(elf: ELFFile) -> Iterator[tuple[int, str, str]]:
    """The index, name and version of each undefined symbol."""
    symbols, table = _section(elf, "SHT_DYNSYM"), _section(elf, "SHT_GNU_versym")
    needs = _section(elf, "SHT_GNU_verneed")
    names = {
        entry["vna_other"]: entry.name
        for _, entries in (needs.iter_versions() if needs else ())
        for entry in entries
    }
    for index, symbol in enumerate(symbols.iter_symbols() if symbols else ()):
        if symbol.name and symbol["st_shndx"] == "SHN_UNDEF":
            yield index, symbol.name, names.get(table and table.get_symbol(index)["ndx"], "")


def inspect(file: BinaryIO) -> Library:
    elf = _open(file)
    dynamic = _section(elf, "SHT_DYNAMIC")
    tags = list(dynamic.iter_tags()) if dynamic else []
    paths = [getattr(tag, "rpath", None) or getattr(tag, "runpath", "") for tag in tags]
    return Library(
        arch=_ARCHES.get(elf["e_machine"], str(elf["e_machine"])),
        page_size=math.gcd(
            *(
                value
                for segment in elf.iter_segments("PT_LOAD")
                for value in (segment["p_align"], segment["p_vaddr"] - segment["p_offset"])
            )
        ),
        needed=tuple(tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"),
        search_paths=tuple(entry for path in paths if path for entry in path.split(":")),
        imports={name: version for _, name, version in _imports(elf)},
    )


def exports(path: Path) -> set[str]:
    with path.open("rb") as file:
        symbols = _section(_open(file), "SHT_DYNSYM").iter_symbols()
        return {s.name for s in symbols if s.name and s["st_shndx"] != "SHN_UNDEF"}


def bind_to_itself(path: Path) -> None:
    """Make a library use its own definitions, whichever library of the process also has them."""
    with path.open("r+b") as file:
        symbols = _section(_open(file), "SHT_DYNSYM")
        for index, symbol in enumerate(list(symbols.iter_symbols())):
            if symbol["st_shndx"] != "SHN_UNDEF":
                file.seek(symbols["sh_offset"] + index * symbols["sh_entsize"] + _VISIBILITY_AT)
                file.write(_PROTECTED)


def drop_version_needs(path: Path, symbols: Collection[str]) -> None:
    """Let any library supply `symbols`, and stop demanding the versions that only they used.

    The loader refuses a library over a missing version even when no symbol uses it, and patchelf
    clears only the symbols' side. This edits a few fields in place and moves nothing.
    """
    with path.open("r+b") as file:
        elf = _open(file)
        imports = list(_imports(elf))
        dropped = {version for _, name, version in imports if name in symbols}
        dropped -= {version for _, name, version in imports if name not in symbols}
        table, needs = _section(elf, "SHT_GNU_versym"), _section(elf, "SHT_GNU_verneed")
        edits = [
            (table["sh_offset"] + 2 * index, "<H", _ANY_VERSION)
            for index, name, _ in imports
            if name in symbols
        ]
        # Each library has a record that heads a chain of versions, all linked by relative offsets.
        record = needs["sh_offset"]
        for library, entries in needs.iter_versions():
            kept, offset = [], record + library["vn_aux"]
            for entry in entries:
                if entry.name not in dropped:
                    kept.append(offset)
                offset += entry["vna_next"]
            if kept:
                edits += [(record + 2, "<H", len(kept)), (record + 8, "<I", kept[0] - record)]
                for here, following in zip(kept, [*kept[1:], kept[-1]], strict=True):
                    edits.append((here + 12, "<I", following - here))
            record += library["vn_next"]
        for offset, layout, value in edits:
            file.seek(offset)
            file.write(struct.pack(layout, value))
