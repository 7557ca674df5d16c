"""`plan`, `env` and `build`: the pipeline looked at, run up to the compile, and run whole."""

from __future__ import annotations

from typing import Any

from vllm_forge import backends, pipeline
from vllm_forge.backends.protocol import Job
from vllm_forge.bundles import contents
from vllm_forge.context import Context
from vllm_forge.settings import refuse_other_backends
from vllm_forge.store.download import is_downloaded
from vllm_forge.wheels.result import check_destination

_IN_EVERY_PLAN: dict[str, Any] = {
    "variants": [],
    "onednn": None,
    "tuning": [],
    "plugin": None,
    "left_out": {},
}


def open_job(ctx: Context) -> tuple[Context, Job]:
    """The context that is returned has the options of a bundle too."""
    ctx = contents.use(ctx)
    backend = backends.for_target(ctx.settings.target)
    refuse_other_backends(ctx.settings, backend.name, ctx.settings.target or "", "build")
    return ctx, backend.job(ctx)


def _try_patches(ctx: Context, job: Job) -> bool:
    """The build finds the patched source in the cache."""
    if not ((ctx.settings.patch or ctx.settings.pr) and job.origin):
        return False
    if (file := job.origin.archive) and not is_downloaded(ctx.store, file.file, file.sha256):
        ctx.reporter.note(f"your patches were not tried, because {file.file} is not in the cache")
        return False
    job.patch({"vllm": job.origin.fetch(ctx)})
    return True


def plan(ctx: Context) -> dict[str, Any]:
    ctx, job = open_job(ctx)
    tried = {"patches_tried": _try_patches(ctx, job)}
    return _IN_EVERY_PLAN | job.preview() | tried | {"path": str(job.folder), "auto": ctx.choices}


def env(ctx: Context) -> dict[str, Any]:
    ctx, job = open_job(ctx)
    return pipeline.prepare(ctx, job).environments() | {"auto": ctx.choices, "timings": ctx.timings}


def build(ctx: Context) -> dict[str, Any]:
    ctx, job = open_job(ctx)
    check_destination(job.folder)
    folder, manifest = pipeline.build(ctx, job)
    return manifest.model_dump(mode="json") | {"path": str(folder)}
