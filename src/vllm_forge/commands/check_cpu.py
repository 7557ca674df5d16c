"""`audit` and `smoke` of a CPU result, or of any vLLM wheel."""

from __future__ import annotations

from typing import Any

from packaging.specifiers import SpecifierSet

from vllm_forge.backends import upstream
from vllm_forge.backends.cpu import recipe
from vllm_forge.commands.subject import Subject
from vllm_forge.context import Context
from vllm_forge.envs import python, runtime
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.matrix import catalog, request
from vllm_forge.matrix.schema import Target
from vllm_forge.smoke import bench, levels, run
from vllm_forge.wheels import audit as wheel_audit
from vllm_forge.wheels import checks
from vllm_forge.wheels.checks import Check


def _target(subject: Subject) -> Target | None:
    platforms = subject.wheels[0].platforms
    fitting = (t for t in catalog.targets().values() if any(p.endswith(t.arch) for p in platforms))
    return next(fitting, None)


def _audit(ctx: Context, subject: Subject) -> list[Check]:
    with ctx.stage("audit") as stage:
        done = wheel_audit.audit(subject.wheels[0], _target(subject))
        stage.summary = checks.tally(done)
    return done


def audit(ctx: Context, subject: Subject) -> dict[str, Any]:
    return subject.report(_audit(ctx, subject), [])


def _choose_python(ctx: Context, subject: Subject, target: Target) -> python.Choice:
    """One that the wheel's tags allow; for a result, the one that its lock is for."""
    wheel = subject.wheels[0]
    allowed = SpecifierSet(wheel.metadata.get("Requires-Python", ""))

    def fits(minor: str) -> bool:
        name = "cp" + minor.replace(".", "")
        return minor in allowed and any(
            tag.interpreter == name
            or (tag.abi == "abi3" and int(tag.interpreter[3:]) <= int(name[3:]))
            for tag in wheel.tags
        )

    known = catalog.releases(target)[-1].pythons
    usable = [subject.record.requires.python] if subject.record else list(filter(fits, known))
    if not usable:
        raise RequestError(
            f"{wheel.path.name} fits no Python of {', '.join(known)}.", "Use `audit`."
        )
    if ctx.settings.python not in (None, *usable):
        raise invalid_choice(f"Python for {subject.path.name}", ctx.settings.python, usable)
    return python.choose(ctx, usable)


def _for_the_lock(ctx: Context, subject: Subject, target: Target) -> Target:
    asked = request.for_glibc(target, ctx.settings.glibc)
    if not subject.record:
        return asked
    locked = request.for_glibc(target, subject.record.requires.lock_glibc)
    if ctx.settings.glibc and asked != locked:
        raise RequestError(
            f"The lock of {subject.path.name} is for glibc {locked.lock_glibc}.",
            "Leave out --glibc, or build with it.",
        )
    return locked


def _lock(ctx: Context, subject: Subject, target: Target, interpreter: python.Python) -> str:
    if subject.record:
        return subject.lock
    wheel = subject.wheels[0]
    # torch==X+cpu, as upstream's wheels have it, would rule out the main index.
    rules = recipe.load().requirements.model_copy(update={"drop": ()})
    wanted = upstream.requirements(wheel.requirements, rules)[""]
    listed = {release.version: release for release in catalog.releases(target)}
    release = listed.get(wheel.version.public) or catalog.releases(target)[-1]
    return runtime.lock(ctx, wanted, interpreter, target, release)


def smoke(ctx: Context, subject: Subject) -> dict[str, Any]:
    wheel, target = subject.wheels[0], _target(subject)
    variants = wheel.variants(target) if target else []
    if target is None or not variants or any("_C_stable_libtorch" in f for f in wheel.files):
        subject.report(_audit(ctx, subject), [])
        raise RequestError(
            f"{wheel.path.name} holds no CPU kernels for {', '.join(catalog.targets())}.",
            "`smoke` runs CPU wheels and Ascend results; `audit` checks any wheel.",
        )
    target = _for_the_lock(ctx, subject, target)
    bench.check_options(ctx, target)
    choice = _choose_python(ctx, subject, target)
    scope = levels.scope(ctx, target, variants)
    done = _audit(ctx, subject)
    # A wheel from elsewhere often fails the audit, and its owner still wants to know if it runs.
    with ctx.stage("environment"):
        tests = None
        if scope.runs("kernels"):
            interpreter = python.provide(ctx, choice)
            lock = _lock(ctx, subject, target, interpreter)
            tests = bench.prepare(ctx, target, scope, interpreter, lock)
    with ctx.stage("smoke") as stage:
        tested = run.smoke(ctx, target, scope, tests, wheel)
        stage.summary = checks.tally(tested)
    done = subject.remember(ctx, done + tested)
    return subject.report(done, levels.required(ctx, target, variants))
