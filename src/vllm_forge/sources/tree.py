"""The patched source tree: the user's patches, then ours, then the backend's additions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vllm_forge import data
from vllm_forge.context import Context
from vllm_forge.matrix.request import Request
from vllm_forge.sources import archive, patches
from vllm_forge.sources.patches import Patch


class Additions(Protocol):
    """A backend's changes to the source beyond its patches."""

    @property
    def inputs(self) -> object:
        """Everything that `add_to` depends on."""

    def add_to(self, tree: Path) -> None: ...


@dataclass(frozen=True)
class Source:
    tree: Path
    key: str


def series(request: Request) -> list[Patch]:
    """The user's come first, since they were made against upstream's source."""
    ours = request.release.targets[request.target.name].patches
    return [patches.read(path, "user") for path in request.patches] + [
        patches.read(data.PATCHES / name, "forge") for name in ours
    ]


def prepare(
    ctx: Context, file: Path, sha256: str, changes: Sequence[Patch], additions: Additions
) -> Source:
    def make(folder: Path) -> None:
        archive.unpack(file, folder / "tree")
        for patch in changes:
            patches.apply(patch, folder / "tree")
        additions.add_to(folder / "tree")

    inputs = [sha256, [patch.sha256 for patch in changes], additions.inputs]
    folder = ctx.store.entry("sources", inputs, make)
    return Source(folder / "tree", folder.name)
