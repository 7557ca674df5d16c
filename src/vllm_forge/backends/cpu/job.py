"""A CPU build up to its environment."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_forge.backends import common
from vllm_forge.backends.cpu import planning, recipe
from vllm_forge.backends.cpu.build import CpuBuild
from vllm_forge.backends.cpu.checks import running
from vllm_forge.backends.cpu.compile import seen, source_changes
from vllm_forge.backends.cpu.request import CpuRequest
from vllm_forge.backends.protocol import Job, Sources
from vllm_forge.context import Context
from vllm_forge.envs import own_packages
from vllm_forge.errors import BuildError, ForgeError
from vllm_forge.matrix import catalog
from vllm_forge.smoke import levels
from vllm_forge.sources import deps, tree

_COLD_DISK_GIB = {False: 7, True: 12}
"""By whether the build installs vLLM's dependencies too."""


class CpuJob(Job):
    def __init__(self, ctx: Context, request: CpuRequest) -> None:
        self._ctx, self._request = ctx, request
        self.plan = plan = planning.decide(ctx, request)
        self.folder = (
            ctx.settings.out / plan.target.name / (plan.folder + own_packages.read(ctx).label)
        )
        self.required = running.required(
            ctx, plan.target, self.plan.scope, plan.variants, plan.onednn != "none"
        )
        self.origin = self.plan.origin
        self.patch_count = len(self.plan.patches)
        common.check_host(ctx, plan.target.name, plan.platform.toolchains)

    def preview(self) -> dict[str, Any]:
        ctx, plan = self._ctx, self.plan
        build, platform = f"-{plan.build_number}" if plan.build_number else "", plan.platform
        tags = f"{recipe.load().python_tag}-abi3-{platform.tag}"
        downloads: common.Downloads = [
            ("source", (plan.origin.archive,) if plan.origin.archive else ()),
            ("toolchain", catalog.conda_lock(platform.toolchains[ctx.host.arch]).packages),
            *common.python_downloads(ctx, plan.interpreter, platform, plan.scope, headers=True),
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
            **common.preview(ctx, plan.interpreter, plan.patches, plan.deps, plan.scope, downloads),
        }

    def preflight(self) -> None:
        self._ctx.check_cache_path()
        levels.refuse_if_out_of_reach(self.plan.scope, self.required)
        common.warn_of_disk(self._ctx, _COLD_DISK_GIB[self.plan.scope.runs("kernels")])

    def fetch(self) -> Sources:
        found = {"vllm": self.plan.origin.fetch(self._ctx)}
        return found | {dep.name: deps.fetch(self._ctx, dep) for dep in self.plan.deps}

    def patch(self, fetched: Sources) -> Sources:
        plan = self.plan
        release = plan.release.version if plan.origin.snapshot else None
        ours = source_changes.CpuChanges(plan)
        vllm = tree.prepare(self._ctx, fetched["vllm"], plan.patches, ours, release)
        plan = source_changes.fitted(plan, vllm.path)
        source_changes.announce(self._ctx, plan)
        skipped = {name for name in plan.misfits if not seen.replaced()[name].stays}
        applied = [
            p for p in plan.patches if p.origin == "user" or Path(p.name).stem not in skipped
        ]
        self.plan, self.patch_count = replace(plan, patches=applied), len(applied)
        return {**fetched, "vllm": vllm}

    def environment(self, sources: Sources) -> CpuBuild:
        return CpuBuild(self._ctx, self.plan, sources)

    def fallback(self, error: ForgeError) -> CpuJob | None:
        """We have never built Arm's pinned libraries. With unchanged source, all else is known."""
        has_failed = any(check["status"] == "failed" for check in error.report.get("checks", ()))
        is_later = "environment" in self._ctx.timings and (
            isinstance(error, BuildError) or has_failed
        )
        may_be_cause = error.library or (is_later and not self.plan.own_source)
        if self._request.onednn or self.plan.onednn != "source" or not may_be_cause:
            return None
        self._ctx.reporter.warn(
            f"{error.message}\nThe build goes on without oneDNN and Arm Compute Library, and "
            f"so without {catalog.defaults().losses['onednn']}."
        )
        self._ctx.log.mark_recovered()
        self._ctx.choices["onednn"] = "none"
        return CpuJob(self._ctx, replace(self._request, onednn="none"))
