"""`plan`, `env` and `build`: the pipeline looked at, run up to the compile, and run whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_forge.context import Context
from vllm_forge.matrix import ascend, catalog, request

if TYPE_CHECKING:
    from vllm_forge.backends.protocol import Job


def settle(ctx: Context) -> Job:
    """A backend is imported only after the request is checked, so that a refusal is quick."""
    if ctx.settings.bundle:
        from vllm_forge.bundles import contents

        contents.use(ctx)
    if ctx.settings.target in catalog.ascend_targets():
        asked = ascend.from_settings(ctx.settings, ctx.host)
        from vllm_forge.backends.ascend.backend import AscendJob

        return AscendJob(ctx, asked)
    checked = request.from_settings(ctx.settings, ctx.host)
    from vllm_forge.backends.cpu.backend import CpuJob

    return CpuJob(ctx, checked)


def plan(ctx: Context) -> dict[str, Any]:
    job = settle(ctx)
    return job.preview() | {"path": str(job.folder), "auto": ctx.choices}


def env(ctx: Context) -> dict[str, Any]:
    job = settle(ctx)
    from vllm_forge import pipeline

    return pipeline.prepare(ctx, job).environments() | {"auto": ctx.choices, "timings": ctx.timings}


def build(ctx: Context) -> dict[str, Any]:
    job = settle(ctx)
    from vllm_forge import pipeline
    from vllm_forge.wheels.result import check_destination

    check_destination(job.folder)
    folder, manifest = pipeline.build(ctx, job)
    return manifest.model_dump(mode="json") | {"path": str(folder)}
