"""recipes/cpu/recipe.toml."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache

from vllm_forge import data
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile, RequirementRules

FOLDER = data.RECIPES / "cpu"


class Library(Data):
    api: str | None = None
    borrows: tuple[str, ...] = ()
    defines: dict[str, str]


class Bundled(Data):
    file: str
    licence: str
    licence_files: tuple[str, ...]


class Probes(Data):
    required: tuple[str, ...]
    features: dict[str, str]
    other: str

    def feature(self, owner: str, name: str) -> str | None:
        """What the variant must have for the function `owner.name` to answer yes."""
        if name in self.features:
            return self.features[name] or None
        is_probe = owner in ("cpu", "_cpu") and re.fullmatch(r"_is_\w+_supported", name)
        return self.other if is_probe else None

    def denied(self, features: Collection[str]) -> list[str]:
        """The named probes that answer no in a variant with these features."""
        return [name for name, needed in self.features.items() if needed not in ("", *features)]

    def may_be_in(self, code: bytes) -> bool:
        """As `mention`, but many times quicker, and true for more."""
        return any(word.encode() in code for word in ("_supported", "get_capab", *self.features))

    @property
    def mention(self) -> re.Pattern[str]:
        """Code that does not match it has no probe."""
        return re.compile("|".join([r"_is_\w+_supported", "get_capabilities", *self.features]))


class Recipe(DataFile):
    oldest_release: str
    why_not_older: str
    python_tag: str
    cxx_flags: tuple[str, ...]
    job_memory_mib: int
    build_types: dict[str, tuple[str, ...]]
    requirements: RequirementRules
    probes: Probes
    bundled: dict[str, Bundled]
    deps: dict[str, Library]


@cache
def load() -> Recipe:
    return catalog.read(FOLDER / "recipe.toml", Recipe)
