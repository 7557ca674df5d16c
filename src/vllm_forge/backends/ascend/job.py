"""An Ascend build up to its environment."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from vllm_forge.backends import common
from vllm_forge.backends.ascend import recipe
from vllm_forge.backends.ascend.build import PUBLISHED, AscendBuild
from vllm_forge.backends.ascend.checks.running import AscendChecks
from vllm_forge.backends.ascend.host import hardware
from vllm_forge.backends.ascend.plan import make as make_plan
from vllm_forge.backends.ascend.releases import plugin
from vllm_forge.backends.ascend.request import AscendRequest
from vllm_forge.backends.protocol import Job, Sources
from vllm_forge.context import Context
from vllm_forge.envs import own_packages
from vllm_forge.matrix.schema import Archive
from vllm_forge.smoke import levels
from vllm_forge.sources import deps, listing, tree

_COLD_DISK_GIB = 10


class AscendJob(Job):
    def __init__(self, ctx: Context, request: AscendRequest) -> None:
        self._ctx, target = ctx, request.target
        common.check_host(ctx, target.name, target.arches)
        self._device = hardware.device(ctx)
        if not (ctx.settings.arch or ctx.settings.kernels != "auto"):  # so it is for this host
            hardware.refuse_unsupported(self._device.chips)
        self.plan = plan = make_plan(ctx, request, self._device.cann)
        self._checks = AscendChecks(
            ctx, target, plan.platform, self._device, plan.plugin.stack.cann
        )
        self.folder = ctx.settings.out / target.name / (plan.folder + own_packages.read(ctx).label)
        self.origin = plan.vllm
        self.required = self._checks.required
        self.patch_count = len(plan.patches) + len(plan.plugin.patches)

    def _wheel_names(self) -> list[str]:
        plan, request = self.plan, self.plan.request
        build = f"-{request.build_number}" if request.build_number else ""
        python = "cp" + plan.python.minor.replace(".", "")
        compiled = f"vllm_ascend-{plan.plugin_version}{build}-{python}-{python}-manylinux_*"
        return [
            f"vllm-{plan.version}{build}-py3-none-any.whl",
            plan.kernels.file if isinstance(plan.kernels, Archive) else f"{compiled}.whl",
        ]

    def preview(self) -> dict[str, Any]:
        ctx, plan, scope, cann = self._ctx, self.plan, self._checks.scope, self._device.cann
        stack = plan.plugin.stack
        files = (plan.vllm.archive, plan.plugin.origin.archive, plan.kernels)
        downloads: common.Downloads = [
            ("source", tuple(file for file in files if isinstance(file, Archive))),
            *common.python_downloads(ctx, plan.python, plan.platform, scope, headers=False),
            *([] if isinstance(plan.kernels, Archive) else common.ccache_downloads(ctx)),
        ]
        return {
            "target": plan.request.target.name,
            "arch": plan.request.arch,
            "vllm": stack.vllm,
            "version": plan.version,
            "plugin": {
                "version": plan.plugin_version,
                "kernels": "prebuilt" if isinstance(plan.kernels, Archive) else "source",
                "soc_version": plan.request.target.soc_version,
                "torch_npu": stack.torch_npu,
                "cann": stack.cann,
            },
            "host": {
                "versions": cann.versions if cann else {},
                "npus": [asdict(chip) for chip in self._device.chips],
            },
            "left_out": plan.left_out,
            "wheels": self._wheel_names(),
            "torch": {"version": stack.torch, "index": ctx.settings.torch_index},
            **common.preview(
                ctx, plan.python, (*plan.patches, *plan.plugin.patches), plan.deps, scope, downloads
            ),
            "jobs": common.jobs(ctx, recipe.load().job_memory_mib),
        }

    def preflight(self) -> None:
        levels.refuse_if_out_of_reach(self._checks.scope, self.required)
        common.warn_of_disk(self._ctx, _COLD_DISK_GIB)

    def fetch(self) -> Sources:
        ctx, plan = self._ctx, self.plan
        found = {
            "vllm": plan.vllm.fetch(ctx),
            plugin.NAME: plan.plugin.origin.fetch(ctx),
        }
        if isinstance(wheel := plan.kernels, Archive):
            found[PUBLISHED] = tree.Source(listing.fetch(ctx, plugin.NAME, wheel), wheel.sha256)
        return found | {dep.name: deps.fetch(ctx, dep) for dep in plan.deps}

    def patch(self, fetched: Sources) -> Sources:
        ctx, plan = self._ctx, self.plan
        release = plan.plugin.stack.vllm if plan.vllm.snapshot else None
        patched = {"vllm": tree.prepare(ctx, fetched["vllm"], plan.patches, release=release)}
        if source := fetched.get(plugin.NAME):
            patched[plugin.NAME] = tree.prepare(ctx, source, plan.plugin.patches)
        return {**fetched, **patched}

    def environment(self, sources: Sources) -> AscendBuild:
        return AscendBuild(self._ctx, self.plan, sources, self._device)
