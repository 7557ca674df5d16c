"""Our changes to vLLM's Python. Each finds its place by name, so edits beside it do no harm."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile
from vllm_forge.store.digest import value_sha256


class NotFound(Exception):
    """The source lacks what an edit looks for. The text says what that is."""


class Edit(Data):
    module: str
    """`package.*` stands for each module below that package that defines `function`."""
    function: str | None = None
    """`name`, `Class.name` or `*.name`. Without it, the edit is to the module's own code."""
    if_present: bool = False
    """For one model's code. A fork may have removed the module, or what `replace` looks for."""
    first: str = ""
    """Code that runs before upstream's."""
    last: str = ""
    remove_parameter: str | None = None
    remove_refusal: str | None = None
    """Turns off the `if` that has exactly this test and only raises."""
    replace: tuple[str, str] | None = None
    """An expression that the function has once, and the one to put in its place."""


class _EditsFile(DataFile):
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class NamedPatch:
    name: str
    edits: tuple[Edit, ...]
    origin: Literal["forge"] = "forge"
    pull: None = None

    @property
    def paths(self) -> list[str]:
        stems = (edit.module.replace(".", "/") for edit in self.edits)
        return [stem + ending for stem in stems for ending in (".py", "/__init__.py")]

    @property
    def sha256(self) -> str:
        return value_sha256([edit.model_dump(exclude_defaults=True) for edit in self.edits])

    @property
    def key(self) -> str:
        return self.sha256


def read(path: Path) -> NamedPatch:
    return NamedPatch(path.name, catalog.read(path, _EditsFile).edits)
