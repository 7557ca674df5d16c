"""A CPU build up to its environment."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_forge.backends import common
from vllm_forge.backends.cpu import additions, checks, recipe, seen
from vllm_forge.backends.cpu.build import CpuBuild
from vllm_forge.backends.cpu.inputs import gather
from vllm_forge.backends.cpu.request import CpuRequest
from vllm_forge.backends.protocol import Job, Sources
from vllm_forge.context import Context
from vllm_forge.matrix import catalog
from vllm_forge.smoke import levels
from vllm_forge.sources import deps, tree

_COLD_DISK_GIB = {False: 7, True: 12}
"""By whether the build installs vLLM's dependencies too."""


class CpuJob(Job):
    def __init__(self, ctx: Context, request: CpuRequest) -> None:
        self._ctx = ctx
        self.inputs = gather(ctx, request)
        plan = self.inputs.plan
        self.folder = ctx.settings.out / plan.target.name / plan.folder
        self.required = checks.required(
            ctx, plan.target, self.inputs.scope, plan.variants, plan.onednn != "none"
        )
        self.origin = self.inputs.origin
        self.patch_count = len(self.inputs.patches)
        common.check_host(ctx, plan.target.name, plan.platform.toolchains)

    def preview(self) -> dict[str, Any]:
        ctx, inputs, plan = self._ctx, self.inputs, self.inputs.plan
        build, platform = f"-{plan.build_number}" if plan.build_number else "", plan.platform
        tags = f"{recipe.load().python_tag}-abi3-{platform.tag}"
        downloads: common.Downloads = [
            ("source", (inputs.origin.archive,) if inputs.origin.archive else ()),
            ("toolchain", catalog.conda_lock(platform.toolchains[ctx.host.arch]).packages),
            *common.python_downloads(ctx, inputs.python, platform, inputs.scope, headers=True),
            *common.ccache_downloads(ctx),
        ]
        return {
            "target": plan.target.name,
            "arch": platform.arch,
            "vllm": plan.release.version,
            "version": plan.version,
            "variants": [variant.name for variant in plan.variants],
            "onednn": plan.onednn,
            "tuning": list(plan.tuning.wanted),
            "left_out": plan.left_out,
            "wheels": [f"vllm-{plan.version}{build}-{tags}.whl"],
            "torch": {"version": plan.release.torch, "index": ctx.settings.torch_index},
            "jobs": common.jobs(ctx, recipe.load().job_memory_mib),
            **common.preview(
                ctx, inputs.python, inputs.patches, inputs.deps, inputs.scope, downloads
            ),
        }

    def preflight(self) -> None:
        self._ctx.check_cache_path()
        levels.refuse_if_out_of_reach(self.inputs.scope, self.required)
        common.warn_of_disk(self._ctx, _COLD_DISK_GIB[self.inputs.scope.runs("kernels")])

    def fetch(self) -> Sources:
        found = {"vllm": self.inputs.origin.fetch(self._ctx)}
        return found | {dep.name: deps.fetch(self._ctx, dep) for dep in self.inputs.deps}

    def patch(self, fetched: Sources) -> Sources:
        inputs = self.inputs
        release = inputs.plan.release.version if inputs.origin.snapshot else None
        ours = additions.Additions(inputs.plan)
        vllm = tree.prepare(self._ctx, fetched["vllm"], inputs.patches, ours, release)
        plan = additions.fitted(inputs.plan, vllm.path)
        additions.announce(self._ctx, plan)
        skipped = {name for name in plan.misfits if not seen.replaced()[name].stays}
        applied = [
            p for p in inputs.patches if p.origin == "user" or Path(p.name).stem not in skipped
        ]
        self.inputs, self.patch_count = replace(inputs, plan=plan, patches=applied), len(applied)
        return {**fetched, "vllm": vllm}

    def environment(self, sources: Sources) -> CpuBuild:
        return CpuBuild(self._ctx, self.inputs, sources)
