"""What the CPU backend adds to vLLM's source: the choice of a kernel variant, and the tuning."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.compile import seen, steps, tuning
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.backends.cpu.schema import CpuTarget, Variant
from vllm_forge.context import Context
from vllm_forge.matrix.schema import Data

_FINDINGS = "vllm-forge-findings.json"
"""In a patched source, beside the package."""


def variants_json(target: CpuTarget, built: Collection[Variant]) -> str:
    fields, held = {"name", "module", "cpu_flags", "features", "tuning"}, {v.name: v for v in built}
    rows = [
        held.get(each.name, each).model_dump(include=fields)
        | {"isa": variant.name, "built": each.name in held}
        for variant in target.variants
        for each in (variant, *variant.companions)
    ]
    return json.dumps(rows, indent=2) + "\n"


class Findings(Data):
    """Which of our shortcuts hold for one source."""

    misfits: dict[str, str]
    """Why each of these steps and additions does not fit it."""
    steps: steps.Steps

    @classmethod
    def read(cls, tree: Path) -> Findings:
        return cls.model_validate_json((tree / _FINDINGS).read_bytes())

    def write(self, tree: Path) -> None:
        (tree / _FINDINGS).write_text(self.model_dump_json(), encoding="utf-8")


def _checked(plan: CpuPlan) -> list[str]:
    """The steps in replaced.toml that have an effect in this build."""
    traits = {None, plan.onednn, *(each for variant in plan.variants for each in variant.features)}
    unwanted = tuning.table().keys() - plan.tuning.wanted
    return [n for n, row in seen.replaced().items() if n not in unwanted and row.when in traits]


def find(plan: CpuPlan, tree: Path) -> Findings:
    """`tree` has the user's changes, and none of ours."""
    known = seen.nearest(plan.release)
    misfits = seen.reasons(seen.changes(tree, known, _checked(plan)), known)
    return Findings(misfits=misfits, steps=steps.proven(tree, known))


def fitted(plan: CpuPlan, tree: Path) -> CpuPlan:
    """The plan with what fits a tree that `CpuChanges` has changed."""
    return plan.without(Findings.read(tree).misfits)


def announce(ctx: Context, plan: CpuPlan) -> None:
    tuning.announce(ctx, plan.tuning.left_out, plan.needs_all_tuning)
    for name, loss in plan.misfits.items():
        ctx.reporter.warn(f"the step `{name}` does not fit this source: {loss}")


@dataclass(frozen=True)
class CpuChanges:
    plan: CpuPlan
    found: Findings | None = None
    """For a tree that holds only the files that we change."""
    name: str = "cpu-probes"

    @property
    def key(self) -> object:
        known = seen.nearest(self.plan.release).model_dump()
        return [self.plan.tuning.wanted, _checked(self.plan), known]

    def examine(self, tree: Path) -> list[str]:
        (found := self.found or find(self.plan, tree)).write(tree)
        return [name for name in found.misfits if not seen.replaced()[name].stays]

    def add_to(self, tree: Path) -> None:
        from vllm_forge.backends.cpu.compile import probes

        probes.redirect(tree, recipe.load().probes)
        tuning.add_modules(recipe.FOLDER / "python", tree)
        found = Findings.read(tree)
        more = tuning.attach([n for n in self.plan.tuning.wanted if n not in found.misfits], tree)
        Findings(misfits=found.misfits | more, steps=found.steps).write(tree)
