"""The stages of a build, in order."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path

from vllm_forge.backends.protocol import Build, Job
from vllm_forge.background import in_background
from vllm_forge.context import Context
from vllm_forge.errors import CheckError, ForgeError
from vllm_forge.smoke import verdicts
from vllm_forge.wheels import checks, result
from vllm_forge.wheels.audit import lock_beside
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.manifest import Manifest
from vllm_forge.wheels.wheel import Wheel, open_wheel


def prepare(ctx: Context, job: Job, *, will_compile: bool = False) -> Build:
    """Every download and installation, apart from those that can run beside a compile."""
    job.preflight()
    with ctx.stage("fetch") as stage:
        fetched = job.fetch()
        stage.summary = ", ".join(fetched)
    with ctx.stage("patch") as stage:
        sources = job.patch(fetched)
        stage.summary = f"{job.patch_count} patches"
    with ctx.stage("environment") as stage:
        ready = job.environment(sources)
        if not (will_compile and ready.prepares_checks_meanwhile):
            ready.prepare_checks(ctx)
        stage.summary = ready.environment_summary
    return ready


def _audited_wheels(ctx: Context, job: Job, ready: Build) -> tuple[list[Wheel], list[Check]]:
    for name, compile_library in ready.libraries.items():
        with ctx.stage(name):
            compile_library()
    with ctx.store.discarding_on(CheckError):
        with ctx.stage("compile") as stage:
            compiled = ready.compile()
            stage.summary = ready.compile_summary
        with ctx.stage("package") as stage:
            paths = ready.package(compiled)
            wheels = [open_wheel(path) for path in paths]
            stage.summary = "; ".join(wheel.summary for wheel in wheels)
        with ctx.stage("audit") as stage:
            if checks.failed(result.earlier_checks(job.folder, paths)):
                verdicts.forget(ctx, wheels)
            audited = [*ready.audit(wheels), lock_beside(wheels, ready.lock)]
            stage.summary = checks.tally(audited)
            verdicts.judge(audited)
    return wheels, audited


def _build(ctx: Context, job: Job) -> tuple[Path, Manifest]:
    ready = prepare(ctx, job, will_compile=True)
    meanwhile = ready.prepares_checks_meanwhile
    with (
        in_background(ctx, ready.prepare_checks) if meanwhile else nullcontext(lambda: None) as wait
    ):
        wheels, audited = _audited_wheels(ctx, job, ready)
        paths = [wheel.path for wheel in wheels]
        with ctx.stage("smoke") as stage:
            wait()
            tested = ready.smoke(wheels)
            stage.summary = checks.tally(tested)
            if checks.failed(tested) and result.earlier_checks(job.folder, paths):
                result.add_checks(ctx.store, job.folder, tested)  # it has the same bytes
            verdicts.judge([*audited, *tested], job.required)
    with ctx.stage("publish") as stage:
        record = ready.manifest(wheels, [*audited, *tested])
        record = result.publish(ctx.store, job.folder, record, paths, ready.lock)
        verdicts.judge(record.checks)  # it has those of other machines too
        stage.summary = job.folder.name
    return job.folder, record


def build(ctx: Context, job: Job) -> tuple[Path, Manifest]:
    try:
        return _build(ctx, job)
    except ForgeError as error:
        if not (lesser := job.fallback(error)):
            raise
    return _build(ctx, lesser)
