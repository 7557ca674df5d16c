"""The Ascend backend as the pipeline sees it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from vllm_forge.backends import common
from vllm_forge.backends.ascend import plugin, recipe
from vllm_forge.backends.ascend.build import PUBLISHED, AscendBuild
from vllm_forge.backends.ascend.trial import Trial
from vllm_forge.backends.ascend.work import settle
from vllm_forge.backends.protocol import Job, Sources
from vllm_forge.context import Context
from vllm_forge.matrix.ascend import AscendRequest
from vllm_forge.matrix.schema import Archive
from vllm_forge.process import redact
from vllm_forge.smoke import ascend, levels
from vllm_forge.sources import deps, listing, tree

_COLD_DISK_GIB = 10


class AscendJob(Job):
    def __init__(self, ctx: Context, request: AscendRequest) -> None:
        self._ctx, target = ctx, request.target
        common.check_host(ctx, target.name, target.arches)
        self._device = ascend.device(ctx)
        self.work = work = settle(ctx, request, self._device.cann)
        self._trial = Trial(ctx, target, work.machine, self._device, work.plugin.stack.cann)
        self.folder = ctx.settings.out / target.name / work.folder
        self.required = self._trial.required
        self.patch_count = len(work.patches) + len(work.plugin.patches)

    def _wheel_names(self) -> list[str]:
        work, request = self.work, self.work.request
        build = f"-{request.build_number}" if request.build_number else ""
        python = "cp" + work.python.minor.replace(".", "")
        compiled = f"vllm_ascend-{work.plugin_version}{build}-{python}-{python}-manylinux_*"
        return [
            f"vllm-{work.version}{build}-py3-none-any.whl",
            work.kernels.file if isinstance(work.kernels, Archive) else f"{compiled}.whl",
        ]

    def preview(self) -> dict[str, Any]:
        ctx, work, scope, cann = self._ctx, self.work, self._trial.scope, self._device.cann
        stack = work.plugin.stack
        files = (work.vllm.archive, work.plugin.origin.archive, work.kernels)
        downloads: common.Downloads = [
            ("source", tuple(file for file in files if isinstance(file, Archive))),
            *common.python_downloads(ctx, work.python, work.machine, scope, headers=False),
        ]
        return {
            "target": work.request.target.name,
            "arch": work.request.arch,
            "vllm": stack.vllm,
            "version": work.version,
            "variants": [],
            "onednn": None,
            "plugin": {
                "version": work.plugin_version,
                "kernels": "prebuilt" if isinstance(work.kernels, Archive) else "source",
                "soc_version": work.request.target.soc_version,
                "torch_npu": stack.torch_npu,
                "cann": stack.cann,
            },
            "host": {
                "versions": cann.versions if cann else {},
                "npus": [asdict(chip) for chip in self._device.chips],
            },
            "deps": common.describe_deps(ctx, work.deps),
            "left_out": work.left_out,
            "wheels": self._wheel_names(),
            "python": common.describe_python(work.python, work.python.found),
            "torch": {"version": stack.torch, "index": redact(ctx.settings.torch_index)},
            "patches": [patch.name for patch in (*work.patches, *work.plugin.patches)],
            "jobs": common.jobs(ctx, recipe.load().job_memory_mib),
            "smoke": [level for level in levels.LEVELS if scope.runs(level)],
            "not_run": scope.blocked,
            "downloads": common.describe_downloads(ctx, downloads),
        }

    def preflight(self) -> None:
        self._trial.refuse_if_out_of_reach()
        common.warn_of_disk(self._ctx, _COLD_DISK_GIB)

    def fetch(self) -> Sources:
        ctx, work = self._ctx, self.work
        found = {
            "vllm": work.vllm.fetch(ctx),
            plugin.NAME: work.plugin.origin.fetch(ctx),
        }
        if isinstance(wheel := work.kernels, Archive):
            found[PUBLISHED] = tree.Source(listing.fetch(ctx, plugin.NAME, wheel), wheel.sha256)
        return found | {dep.name: deps.fetch(ctx, dep) for dep in work.deps}

    def patch(self, fetched: Sources) -> Sources:
        ctx, work = self._ctx, self.work
        release = work.plugin.stack.vllm if work.vllm.snapshot else None
        return {
            **fetched,
            "vllm": tree.prepare(ctx, fetched["vllm"], work.patches, release=release),
            plugin.NAME: tree.prepare(ctx, fetched[plugin.NAME], work.plugin.patches),
        }

    def environment(self, sources: Sources) -> AscendBuild:
        return AscendBuild(self._ctx, self.work, sources, self._device)
