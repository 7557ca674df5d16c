"""The CPU backend as the pipeline sees it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from vllm_forge.backends.cpu import additions, recipe
from vllm_forge.backends.cpu.build import CpuBuild
from vllm_forge.context import Context
from vllm_forge.envs.python import Python
from vllm_forge.host import resources
from vllm_forge.matrix.plan import Plan
from vllm_forge.matrix.schema import Target
from vllm_forge.sources.tree import Source
from vllm_forge.store.digest import tree_sha256


@dataclass(frozen=True)
class CpuBackend:
    target: Target

    @property
    def inputs(self) -> object:
        added = tree_sha256(recipe.FOLDER / "python")
        return [added, recipe.load().probes]

    def add_to(self, tree: Path) -> None:
        additions.add_to(tree)

    def wheel_names(self, plan: Plan) -> list[str]:
        build = f"-{plan.build_number}" if plan.build_number else ""
        tags = f"{recipe.load().python_tag}-abi3-{self.target.platform_tag}"
        return [f"vllm-{plan.version}{build}-{tags}.whl"]

    def jobs(self, ctx: Context) -> int:
        if ctx.settings.jobs:
            return ctx.settings.jobs
        cores, free = resources.cores(), resources.free_memory()
        jobs = max(1, min(cores, free // (recipe.load().job_memory_mib * resources.MIB)))
        ctx.chose("jobs", jobs, f"{cores} cores, {free / resources.GIB:.0f} GiB free")
        return jobs

    def environment(self, ctx: Context, plan: Plan, source: Source, python: Python) -> CpuBuild:
        return CpuBuild(ctx, plan, source, python, self.jobs(ctx))
