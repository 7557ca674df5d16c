"""Compare a source with the code that we have seen. Our shortcuts hold for no other code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import tomli
from packaging.version import Version

from vllm_forge import data
from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.schema import CpuRelease
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile
from vllm_forge.sources import fingerprints

FOLDER = data.MATRIX / "seen"


class Replaced(Data):
    """A row of replaced.toml, which explains the fields."""

    code: tuple[str, ...]
    within: tuple[str, ...] = ()
    when: str | None = None
    stays: str | None = None


class _Table(DataFile):
    ignored: tuple[str, ...]
    steps: dict[str, Replaced]


class Step(Data):
    files: tuple[str, ...]
    fingerprint: str | None = None
    """Only a batch and attention have one."""


class Seen(DataFile):
    """One release's file in build_matrix/seen/."""

    release: str
    openings: tuple[str, ...] = ()
    """Of the files that mean the same after torch's precompiled header."""
    steps: tuple[Step, ...] = ()
    """The longest first."""
    code: dict[str, dict[str, str]] = {}
    """For each step in replaced.toml, the fingerprint of each piece that it stands in for."""


@cache
def _table() -> _Table:
    return catalog.read(recipe.FOLDER / "replaced.toml", _Table)


def replaced() -> dict[str, Replaced]:
    return _table().steps


def nearest(release: CpuRelease) -> Seen:
    """Never an earlier one too: going back to an earlier release's code is also a change."""
    base = Version(Version(release.version).base_version)
    known = sorted(Version(path.stem) for path in FOLDER.glob("*.toml"))
    usable = [each for each in known if each < base or (each == base and not release.is_backtested)]
    path = FOLDER / f"{[known[0], *usable][-1]}.toml"
    return Seen.model_validate(tomli.loads(path.read_text(encoding="utf-8")))  # record.py writes it


def pieces(source: Path, names: Iterable[str]) -> dict[str, dict[str, str]]:
    """What `Seen.code` would hold for this source."""
    reader = fingerprints.Reader(source, _table().ignored)
    reached = {n: reader.reached(replaced()[n].code, replaced()[n].within) for n in names}
    return {
        name: {label: fingerprints.of(tokens) for label, tokens in found.items()}
        for name, found in reached.items()
    }


def changes(source: Path, seen: Seen, names: Iterable[str]) -> dict[str, list[str]]:
    """Those of the named steps whose code has changed, each with the pieces that differ.

    A source that has none of a step's code has nothing to hide there.
    """
    found = pieces(source, (name for name in names if name in replaced()))
    differing = {n: fingerprints.differing(found[n], seen.code.get(n, {})) for n in found}
    return {name: labels for name, labels in differing.items() if labels and found[name]}


def reasons(changed: Mapping[str, list[str]], seen: Seen) -> dict[str, str]:
    def reason(first: str, *others: str) -> str:
        file, _, name = first.partition("::")
        what = f"{name.replace('#', 'the code under ')} in {file}" if name else file
        more = f", and so does the code in {len(others)} more places" if others[1:] else ""
        more = f", and so does {others[0].rpartition('::')[2]}" if len(others) == 1 else more
        return f"{what} differs from vLLM {seen.release}{more}"

    return {name: reason(*labels) for name, labels in changed.items()}


def loss(name: str, reason: str) -> str:
    """What it means that a step other than an addition does not fit."""
    if stays := replaced()[name].stays:
        return f"{reason}. That change is not in the wheel: {stays}."
    return f"{reason}. The source's own code is used."
