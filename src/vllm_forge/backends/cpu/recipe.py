"""recipes/cpu/recipe.toml."""

from __future__ import annotations

from functools import cache

from vllm_forge import data
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile, RequirementRules

FOLDER = data.RECIPES / "cpu"


class Library(Data):
    targets: tuple[str, ...]
    defines: dict[str, str]


class Bundled(Data):
    file: str
    licence: str
    licence_files: tuple[str, ...]


class Recipe(DataFile):
    python_tag: str
    helper_modules: tuple[str, ...]
    cxx_flags: tuple[str, ...]
    job_memory_mib: int
    slow_sources: tuple[str, ...]
    requirements: RequirementRules
    probes: dict[str, str]
    bundled: dict[str, Bundled]
    deps: dict[str, Library]


@cache
def load() -> Recipe:
    return catalog.read(FOLDER / "recipe.toml", Recipe)
