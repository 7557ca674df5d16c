"""Our additions for speed: which of them fit a source, and what they change in a variant."""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from packaging.version import Version

from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.schema import Variant
from vllm_forge.context import Context
from vllm_forge.errors import BuildError
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile
from vllm_forge.sources import edits, patches, tree
from vllm_forge.sources.edits import NotFound
from vllm_forge.store.digest import tree_sha256, value_sha256
from vllm_forge.wheels.manifest import Tuning, TuningAdded

FOLDER = recipe.FOLDER / "tuning"
STOCK = "stock"
"""The word in the version of a wheel that has none of them."""


class Addition(Data):
    """A row of tuning.toml, which explains the fields."""

    title: str
    variants: tuple[str, ...] | None = None
    builds_on: str | None = None
    since: str = "0"
    needs: dict[str, tuple[str, ...]] = {}
    cpu_flags: tuple[str, ...] = ()
    compiler_flags: tuple[str, ...] = ()


class _Table(DataFile):
    additions: dict[str, Addition]


@cache
def table() -> dict[str, Addition]:
    return catalog.read(FOLDER / "tuning.toml", _Table).additions


def offered(variants: Iterable[Variant], release: str | None = None) -> tuple[str, ...]:
    names = {variant.name for variant in variants}
    return tuple(
        name
        for name, row in table().items()
        if names.intersection(row.variants or names)
        and not (release and Version(Version(release).base_version) < Version(row.since))
    )


def tuned(variant: Variant, additions: Collection[str]) -> Variant:
    """With those of `additions` that are meant for it."""
    own = tuple(name for name in offered([variant]) if name in additions)
    needed = (flag for name in own for flag in table()[name].cpu_flags)
    flags = tuple(dict.fromkeys([*variant.cpu_flags, *needed]))
    return variant.model_copy(update={"tuning": own, "cpu_flags": flags})


def compiler_flags(variant: Variant) -> list[str]:
    return [flag for name in variant.tuning for flag in table()[name].compiler_flags]


def cmake_defines(variants: Iterable[Variant]) -> dict[str, str]:
    """For recipes/cpu/cmake/hooks.cmake."""
    return {
        f"FORGE_{kind}_{variant.module}": ";".join(words)
        for variant in variants
        for kind, words in (("TUNING", variant.tuning), ("FLAGS", compiler_flags(variant)))
    }


def named_in(line: str) -> list[str]:
    """The addition, if any, in whose file a line of the compiler's message has its place."""
    found = re.search(r"recipe/tuning/([\w-]+)/\S+:\d+[,:]", line)
    return [found[1]] if found and found[1] in table() else []


def _sha256(name: str) -> str:
    files = [tree_sha256(path) for path in (FOLDER / name, FOLDER / "include") if path.exists()]
    return value_sha256([table()[name].model_dump(), files])


def _check(row: Addition, source: Path) -> None:
    def text(name: str) -> str:
        if not (source / name).is_file():
            raise NotFound(f"the source has no {name}")
        return (source / name).read_text(encoding="utf-8", errors="replace")

    for name, wanted in row.needs.items():
        words = "".join(text(name).split())
        if lacking := [each for each in wanted if "".join(each.split()) not in words]:
            raise NotFound(f"{name} has no `{lacking[0]}`")


def paths(names: Iterable[str]) -> set[str]:
    """The files of a source that these additions read or change."""
    found: set[str] = set()
    for name in names:
        found.update(table()[name].needs, modules(FOLDER / name))
        found.update(path for change in _changes(name) for path in change.paths)
    return found


def _changes(name: str) -> list[tree.Patch]:
    named: list[tree.Patch] = [edits.read(path) for path in (FOLDER / name).glob("edits.toml")]
    return named + [patches.read(path, "forge") for path in sorted((FOLDER / name).glob("*.patch"))]


def modules(folder: Path) -> dict[str, Path]:
    """The Python files in a folder of ours, by their names in a source."""
    return {f"vllm/{path.name}": path for path in sorted(folder.glob("*.py"))}


def add_modules(folder: Path, source: Path) -> None:
    if taken := [name for name in modules(folder) if (source / name).exists()]:
        raise NotFound(f"the source has its own {taken[0]}")
    for name, path in modules(folder).items():
        shutil.copyfile(path, source / name)


def _attach(name: str, source: Path) -> None:
    """All of it, or nothing."""
    _check(table()[name], source)
    changes = _changes(name)
    touched = (source / path for change in changes for path in change.paths)
    before = {path: path.read_bytes() for path in touched if path.is_file()}
    try:
        for change in changes:
            tree.apply(change, source)
        add_modules(FOLDER / name, source)
    except NotFound:
        for path, content in before.items():
            path.write_bytes(content)
        raise


def attach(names: Iterable[str], source: Path) -> dict[str, str]:
    """Returns those that do not fit, each with the reason."""
    left_out: dict[str, str] = {}
    attached: set[str | None] = {None}
    for name in names:
        try:
            if (base := table()[name].builds_on) not in attached:
                raise NotFound(f"it needs `{base}`")
            _attach(name, source)
            attached.add(name)
        except NotFound as error:
            left_out[name] = str(error)
    return left_out


def announce(ctx: Context, left_out: Mapping[str, str], needs_all: bool) -> None:
    """`auto` goes on without what does not fit, and `on` does not."""
    for name, why in left_out.items():
        if needs_all:
            raise BuildError(
                f"The tuning `{name}` does not fit this source: {why}.",
                "Use --tuning auto to build without it.",
            )
        ctx.reporter.warn(f"the tuning `{name}` is left out: {why}")


@dataclass(frozen=True)
class Selection:
    wanted: tuple[str, ...]
    left_out: dict[str, str]
    """With the reason."""

    @property
    def applied(self) -> tuple[str, ...]:
        return tuple(name for name in self.wanted if name not in self.left_out)

    def without(self, more: Mapping[str, str]) -> Selection:
        gone = {**self.left_out, **more}
        bases = {name: table()[name].builds_on for name in self.wanted if name not in gone}
        above = {name: f"it needs `{base}`" for name, base in bases.items() if base in gone}
        return replace(self, left_out=gone | above)

    @property
    def record(self) -> Tuning:
        added = {
            name: TuningAdded(title=table()[name].title, sha256=_sha256(name))
            for name in self.applied
        }
        return Tuning(added=added, left_out=self.left_out)
