"""The patched source tree: the user's patches, then ours, then the backend's own changes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from packaging.version import Version

from vllm_forge import data
from vllm_forge.context import Context
from vllm_forge.errors import BuildError, RequestError, step_failed
from vllm_forge.sources import archive, edits, patches, snapshot
from vllm_forge.sources.edits import NamedPatch, NotFound
from vllm_forge.sources.names import readable
from vllm_forge.store.digest import tree_sha256
from vllm_forge.store.sync import sync

Patch = patches.Patch | NamedPatch


class SourceChanges(Protocol):
    """A backend's changes to the source beyond its patches."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> object:
        """All that decides what it adds."""

    def examine(self, tree: Path) -> Collection[str]:
        """Sees the tree before any change of ours. Returns our patches that must be left out."""

    def add_to(self, tree: Path) -> None: ...


@dataclass(frozen=True)
class Source:
    path: Path
    """A file or a folder, which is only ever read."""
    key: str
    """A hash that stands for its content."""
    links: tuple[tuple[str, str], ...] = ()
    """Each folder that was a link and is now a copy, with the folder that it is a copy of."""


def _ours(name: str) -> Path:
    """A patch is known without its ending, so that it can change from lines to named edits."""
    return next(data.PATCHES.glob(name.removesuffix(".patch") + ".*"))


def covers(name: str, release: Version) -> bool:
    """Whether one of our patches is meant for this release, by the range that it states."""
    text = _ours(name).read_text(encoding="utf-8")
    stated = re.search(r"(?m)^(?:# )?Covers: (\S+) (?:and later|to (\S+))$", text)
    assert stated, f"{name} has no Covers line"
    base = Version(release.base_version)
    return Version(stated[1]) <= base <= (Version(stated[2]) if stated[2] else base)


def series(users: Iterable[Path], ours: Iterable[str]) -> list[Patch]:
    """The user's come first, since they were made against upstream's source."""
    found: list[Patch] = [patches.read(path, "user") for path in users]
    for path in map(_ours, ours):
        found.append(edits.read(path) if path.suffix == ".toml" else patches.read(path, "forge"))
    return found


def apply(patch: Patch, tree: Path) -> None:
    if isinstance(patch, NamedPatch):
        from vllm_forge.sources import syntax

        for edit in patch.edits:
            syntax.apply(edit, tree)
        return
    try:
        patches.apply(patch, tree)
    except BuildError as error:
        if patch.origin == "user":
            raise
        raise NotFound(error.message.rstrip(".")) from error


def unpacked(ctx: Context, origin: Source) -> Path:
    """Kept, since copying it for the next set of patches is much quicker than unpacking."""
    if origin.path.is_dir():
        return origin.path

    def make(out: Path) -> None:
        archive.unpack(origin.path, out / "tree")
        snapshot.copy_linked_folders(ctx, out / "tree", origin.path.name)

    # `origin.own` keeps the same archive under its bare hash, with its links.
    return ctx.store.entry("unpacked", [origin.key], make) / "tree"


def _check_copies(origin: Source, tree: Path) -> None:
    """A patch to a folder does not reach the copy that stands for a link to that folder."""
    for link, target in origin.links:
        # No build reads a hidden one, such as the link among vLLM's notes for coding agents.
        folders = (origin.path / target, tree / target, tree / link)
        if link.startswith(".") or not all(map(Path.is_dir, folders)):
            continue
        before, after, copy = map(tree_sha256, folders)
        if after not in (before, copy):
            raise RequestError(
                readable(f"A patch changes {target}, and {link} in the source is a link to it."),
                "Apply the patch to your source yourself, or replace the link with a folder.",
            )


def change(
    tree: Path, changes: Sequence[Patch], own: SourceChanges | None, release: str | None
) -> None:
    """`release` is written where an archive of vLLM has it and a checkout has not."""
    if release:
        stamp = f"__version__ = version = {release!r}\n"
        stamp += f"__version_tuple__ = version_tuple = {Version(release).release}\n"
        (tree / "vllm/_version.py").write_text(stamp, encoding="utf-8")
    users = [patch for patch in changes if patch.origin == "user"]
    for patch in users:
        apply(patch, tree)
    left_out = own.examine(tree) if own else ()
    ours = {Path(patch.name).stem: patch for patch in changes if patch.origin == "forge"}
    steps = [(name, partial(apply, patch)) for name, patch in ours.items() if name not in left_out]
    for name, step in steps + ([(own.name, own.add_to)] if own else []):
        try:
            step(tree)
        except NotFound as error:
            raise step_failed(name, str(error), own_source=bool(release or users)) from error


def prepare(
    ctx: Context,
    origin: Source,
    changes: Sequence[Patch],
    own: SourceChanges | None = None,
    release: str | None = None,
) -> Source:
    """A copy of `origin`, after `change`."""

    def make(folder: Path) -> None:
        sync(unpacked(ctx, origin), folder / "tree")
        change(folder / "tree", changes, own, release)
        _check_copies(origin, folder / "tree")
        snapshot.copy_linked_folders(ctx, folder / "tree", "the patched source")

    inputs = [
        origin.key,
        origin.links,
        [patch.key for patch in changes],
        own and [own.name, own.key],
        release,
    ]
    folder = ctx.store.entry("sources", inputs, make)
    return Source(folder / "tree", folder.name)
