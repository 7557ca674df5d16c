"""`audit` and `smoke`: check a result folder, or any wheel of vLLM or of a plugin."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_forge import backends
from vllm_forge.backends.protocol import Backend
from vllm_forge.bundles import contents
from vllm_forge.context import Context
from vllm_forge.errors import ForgeError, RequestError
from vllm_forge.smoke import verdicts
from vllm_forge.wheels import checks, result
from vllm_forge.wheels.artifact import Artifact, open_artifact
from vllm_forge.wheels.audit import lock_beside, outcome
from vllm_forge.wheels.checks import Check


def _backend(artifact: Artifact) -> Backend:
    if artifact.record:
        return backends.for_result(artifact.record)
    for backend in reversed(backends.every()):
        if backend.recognises(artifact.wheels[0]):
            return backend
    raise RequestError(
        f"We cannot tell the target of {artifact.path.name}.", "Name its result folder."
    )


def audit_checks(artifact: Artifact, asked: str | None = None) -> list[Check]:
    """`asked` is the target that it has to be for."""
    if not (record := artifact.record):
        return (backends.for_target(asked) if asked else _backend(artifact)).audit(artifact, asked)
    own, name = _backend(artifact), asked or record.target
    target = backends.for_target(name).targets()[name]

    def manifest() -> Iterator[str]:
        return artifact.disagreements(target)

    return [
        outcome(manifest),
        *own.audit(artifact, name if name in own.targets() else record.target),
        lock_beside(artifact.wheels, artifact.stored_lock),
    ]


def _audit(ctx: Context, artifact: Artifact, asked: str | None = None) -> list[Check]:
    with ctx.stage("audit") as stage:
        done = audit_checks(artifact, asked)
        stage.summary = checks.tally(done)
    return done


def _report(artifact: Artifact, done: Sequence[Check], required: Sequence[str]) -> dict[str, Any]:
    about = {"path": str(artifact.path), "wheel": artifact.wheels[0].path.name}
    try:
        verdicts.judge(done, required)
    except ForgeError as error:
        error.report |= about
        raise
    return about | {"checks": [check.model_dump() for check in done]}


def audit(ctx: Context, path: str) -> dict[str, Any]:
    artifact = open_artifact(path)
    return _report(artifact, _audit(ctx, artifact, ctx.settings.target), ())


def smoke(ctx: Context, path: str) -> dict[str, Any]:
    artifact = open_artifact(path)
    contents.use(ctx)
    ctx.store.offer(artifact.private_wheels)
    done = _audit(ctx, artifact)
    # A wheel from elsewhere often fails the audit, and its owner still wants to know if it runs.
    tested, required = _backend(artifact).smoke(ctx, artifact)
    if not tested:
        _report(artifact, done, ())
        raise RequestError(
            f"{artifact.wheels[0].path.name} holds no kernels that `smoke` can run by themselves.",
            "Name a result folder, or use `audit`, which checks any wheel.",
        )
    if checks.failed(done := done + tested):
        verdicts.forget(ctx, artifact.wheels)
    if artifact.record and os.access(artifact.path, os.W_OK):
        done = list(result.add_checks(ctx.store, artifact.path, done).checks)
    elif artifact.record:
        ctx.reporter.warn(f"{artifact.path} is read-only, so these checks are not recorded in it")
        done = checks.merge(artifact.record.checks, done)
    return _report(artifact, done, required)
