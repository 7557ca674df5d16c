"""`audit` and `smoke` of a CPU result, or of any vLLM wheel."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet

from vllm_forge.backends import upstream
from vllm_forge.backends.cpu import recipe, request, schema
from vllm_forge.backends.cpu.checks import running
from vllm_forge.backends.cpu.checks.audit import CpuAudit, held_variants
from vllm_forge.backends.cpu.plan import promises_onednn
from vllm_forge.backends.cpu.schema import CpuTarget
from vllm_forge.context import Context
from vllm_forge.envs import python, runtime
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Platform, Release
from vllm_forge.smoke import environment
from vllm_forge.sources import listing, origin, tree
from vllm_forge.wheels.artifact import Artifact
from vllm_forge.wheels.audit import Audit
from vllm_forge.wheels.checks import Check, tally
from vllm_forge.wheels.wheel import Wheel


def _target(wheel: Wheel) -> CpuTarget | None:
    tagged = (
        t for t in schema.targets().values() if any(p.endswith(t.arches) for p in wheel.platforms)
    )
    return next(tagged, None)


def audit(artifact: Artifact, asked: str | None) -> list[Check]:
    wheel = artifact.wheels[0]
    if target := schema.targets()[asked] if asked else _target(wheel):
        return CpuAudit(wheel, target, (), artifact.record, guessed=not asked).checks()
    return Audit(wheel).checks()


def _choose_python(ctx: Context, artifact: Artifact) -> python.Choice:
    """One that the wheel's tags allow; for a result, the one that its lock is for."""
    wheel = artifact.wheels[0]
    allowed = SpecifierSet(wheel.metadata.get("Requires-Python", ""))

    def fits(minor: str) -> bool:
        name = "cp" + minor.replace(".", "")
        return minor in allowed and any(
            tag.interpreter == name
            or (tag.abi == "abi3" and int(tag.interpreter[3:]) <= int(name[3:]))
            for tag in wheel.tags
        )

    known = catalog.releases(Release)[-1].pythons
    usable = [artifact.record.requires.python] if artifact.record else list(filter(fits, known))
    if not usable:
        raise RequestError(
            f"{wheel.path.name} fits no Python of {', '.join(known)}.", "Use `audit`."
        )
    if ctx.settings.python not in (None, *usable):
        raise invalid_choice(f"Python for {artifact.path.name}", ctx.settings.python, usable)
    return python.choose(ctx, usable)


def _for_the_lock(ctx: Context, artifact: Artifact, target: CpuTarget) -> Platform:
    asked = request.for_glibc(target, ctx.settings.glibc)
    if not artifact.record:
        return asked
    locked = request.for_glibc(target, artifact.record.requires.lock_glibc)
    if ctx.settings.glibc and asked != locked:
        raise RequestError(
            f"The lock of {artifact.path.name} is for glibc {locked.lock_glibc}.",
            "Leave out --glibc, or build with it.",
        )
    return locked


def _lock(ctx: Context, artifact: Artifact, platform: Platform, interpreter: python.Python) -> str:
    if artifact.record:
        return artifact.lock
    wheel = artifact.wheels[0]
    # torch==X+cpu, as upstream's wheels have it, would rule out the main index.
    rules = recipe.load().requirements.model_copy(update={"drop": ()})
    wanted = upstream.requirements(wheel.requirements, rules)[""]
    release = catalog.release(wheel.version.public) or catalog.releases(Release)[-1]
    tested = catalog.tested_lock("runtime", release.version, platform.arch)
    return runtime.lock(
        ctx, wanted, interpreter, platform, release, tested, OwnWheel.of(wheel.metadata)
    )


def _source(ctx: Context, artifact: Artifact) -> Path:
    """For its tests. A result does not hold its source, but a published one can be had again."""
    if ctx.settings.source:
        return origin.own(ctx, "vllm", ctx.settings.source, "--source").fetch(ctx).path
    wheel, record = artifact.wheels[0], artifact.record
    listed = catalog.release(wheel.version.public)
    file = listed.source if listed else listing.published(ctx, "vllm", wheel.version.public)[0]
    if not record:
        ctx.chose("source", file.file, "a lone wheel does not name its source; --source does")
    elif record.inputs["source"].sha256 != file.sha256 or any(
        patch.origin == "user" for patch in record.patches
    ):
        raise RequestError(
            f"{artifact.path.name} was built from your own source or patches, "
            "and `upstream` runs the tests of that source.",
            "Name it with --source, with your patches applied. Or use `build --smoke upstream`.",
        )
    return tree.unpacked(ctx, origin.released("vllm", file).fetch(ctx))


def smoke(ctx: Context, artifact: Artifact) -> tuple[list[Check], Sequence[str]]:
    wheel = artifact.wheels[0]
    if not ((target := _target(wheel)) and (variants := held_variants(wheel, target))):
        return [], ()
    platform = _for_the_lock(ctx, artifact, target)
    running.check_options(ctx, platform)
    choice, scope = _choose_python(ctx, artifact), running.scope(ctx, platform, variants)
    with ctx.stage("environment"):
        shared, source = None, _source(ctx, artifact) if scope.runs("upstream") else None
        if scope.runs("kernels"):
            interpreter = python.provide(ctx, choice)
            lock = _lock(ctx, artifact, platform, interpreter)
            shared = environment.prepare(ctx, platform, scope, interpreter, lock, source)
    with ctx.stage("smoke") as stage:
        tested = running.run_checks(ctx, target, scope, shared, wheel)
        stage.summary = tally(tested)
    return tested, running.required(ctx, target, scope, variants, promises_onednn(wheel.version))
