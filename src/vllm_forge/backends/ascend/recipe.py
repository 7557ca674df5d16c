"""recipes/ascend/recipe.toml."""

from __future__ import annotations

from functools import cache

from vllm_forge import data
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile

FOLDER = data.RECIPES / "ascend"


class Row(Data):
    vllm: str
    cann: str
    torch_npu: dict[str, str] = {}
    """The version that the source pins, and the one that upstream's table gives in its place."""


class Recipe(DataFile):
    oldest_release: str
    why_not_older: str
    base_image: str
    job_memory_mib: int
    host_tools: tuple[str, ...]
    needs_cpu_torch_from: str
    cann_downloads: str
    driver_mounts: tuple[str, ...]
    device_group: int
    passed_on: tuple[str, ...]
    releases: dict[str, Row]
    provided: tuple[str, ...]
    drop: tuple[str, ...]
    overrides: tuple[str, ...]


@cache
def load() -> Recipe:
    return catalog.read(FOLDER / "recipe.toml", Recipe)
