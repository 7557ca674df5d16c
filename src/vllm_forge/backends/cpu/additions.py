"""What the CPU backend adds to vLLM's source: the choice of a kernel variant, and the tuning."""

from __future__ import annotations

import json
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vllm_forge.backends.cpu import recipe, tuning
from vllm_forge.backends.cpu.schema import CpuTarget, Variant


def variants_json(target: CpuTarget, built: Collection[Variant]) -> str:
    fields, held = {"name", "module", "cpu_flags", "features", "tuning"}, {v.name: v for v in built}
    rows = [
        held.get(each.name, each).model_dump(include=fields)
        | {"isa": variant.name, "built": each.name in held}
        for variant in target.variants
        for each in (variant, *variant.companions)
    ]
    return json.dumps(rows, indent=2) + "\n"


@dataclass(frozen=True)
class Additions:
    key: tuple[str, ...] = ()
    """The names of the tuning that is wanted."""
    name: str = "cpu-probes"

    def add_to(self, tree: Path) -> None:
        from vllm_forge.backends.cpu import probes

        probes.redirect(tree, recipe.load().probes)
        for path in (recipe.FOLDER / "python").glob("*.py"):
            shutil.copyfile(path, tree / "vllm" / path.name)
        tuning.attach(self.key, tree)
