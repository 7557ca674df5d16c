"""The stages of a build, in order."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from vllm_forge.backends.protocol import Build
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.smoke import bench, verdicts
from vllm_forge.sources import archive, deps, tree
from vllm_forge.wheels import checks, result
from vllm_forge.wheels.manifest import Manifest
from vllm_forge.wheels.wheel import open_wheel
from vllm_forge.work import Work, describe, preflight


@dataclass(frozen=True)
class Ready:
    python: python.Python
    deps: dict[str, tree.Source]
    build: Build
    bench: bench.Bench | None


def prepare(ctx: Context, work: Work) -> Ready:
    """Every download and installation."""
    plan = work.plan
    preflight(ctx, work)
    with ctx.stage("fetch") as stage:
        file = archive.fetch(ctx, "vllm", plan.release.source)
        libraries = {dep.name: deps.fetch(ctx, dep) for dep in work.deps}
        stage.summary = ", ".join([file.name, *libraries])
    with ctx.stage("patch") as stage:
        source = tree.prepare(ctx, file, plan.release.source.sha256, work.patches, work.backend)
        stage.summary = f"{len(work.patches)} patches"
    with ctx.stage("environment") as stage:
        interpreter = python.provide(ctx, work.python)
        built = work.backend.environment(ctx, plan, source, interpreter)
        tests = bench.prepare(ctx, plan.target, work.scope, interpreter, built.lock)
        stage.summary = (
            f"Python {interpreter.version}, GCC {built.toolchain.gcc}, torch {built.torch.version}"
        )
    return Ready(interpreter, libraries, built, tests)


def build(ctx: Context, work: Work) -> tuple[Path, Manifest]:
    plan, ready = work.plan, prepare(ctx, work)
    for name, source in ready.deps.items():
        with ctx.stage(name) as stage:
            ready.build.compile_dep(name, source)
            stage.summary = source.key[:12]
    with ctx.stage("compile") as stage:
        compiled = ready.build.compile()
        stage.summary = ", ".join(variant.name for variant in plan.variants)
    with ctx.stage("package") as stage:
        packaged = ready.build.package(compiled)
        wheel = open_wheel(packaged.wheel)
        stage.summary = f"{plan.target.platform_tag}, {wheel.path.stat().st_size / 1e6:.1f} MB"
    with ctx.stage("audit") as stage:
        audited = verdicts.audit_once(ctx, plan.target, wheel, ready.build.expected_files)
        stage.summary = checks.tally(audited)
        verdicts.judge(audited)
    with ctx.stage("smoke") as stage:
        tested = verdicts.smoke_once(ctx, plan.target, work.scope, ready.bench, wheel)
        stage.summary = checks.tally(tested)
        verdicts.judge([*audited, *tested], work.required)
    with ctx.stage("publish") as stage:
        record = describe(ctx, work, ready.build, packaged, [*audited, *tested])
        record = result.publish(ctx.store, work.folder, record, wheel.path, ready.build.lock)
        stage.summary = work.folder.name
    return work.folder, record
