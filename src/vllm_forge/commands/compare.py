"""`compare`: what differs between two results, in their files and in what they do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vllm_forge import backends
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.errors import CheckError, RequestError
from vllm_forge.installing import installation
from vllm_forge.matrix import catalog
from vllm_forge.publishing import fetch
from vllm_forge.smoke import environment, sandbox, turns
from vllm_forge.smoke.levels import Scope
from vllm_forge.wheels import differences
from vllm_forge.wheels.artifact import Artifact, open_artifact


@contextmanager
def installed(ctx: Context, artifact: Artifact, other: Artifact) -> Iterator[sandbox.Sandbox]:
    """With its own lock. A lone wheel gets that of `other`."""
    locked = artifact if artifact.record else other
    if not (record := locked.record):
        raise RequestError("Two lone wheels have no lock to run with.", "Name a result folder.")
    backend, needs = backends.for_result(record), record.requires
    installation.check_system(ctx, record)
    backend.check_hardware(ctx, record)
    ctx.store.offer(locked.private_wheels)
    platform = catalog.platforms()[record.arch].with_lock_for(needs.lock_glibc)
    interpreter = python.provide(ctx, python.choose(ctx, [needs.python]))
    shared = environment.prepare(ctx, platform, Scope("kernels", {}), interpreter, locked.lock)
    assert shared is not None
    with sandbox.install(ctx, shared, artifact.wheels) as box:
        yield replace(box, env=backend.server_environment(ctx, box.venv, None, box.env))


def compare(ctx: Context, first: str, second: str) -> dict[str, Any]:
    model, fail_on = ctx.settings.model, ctx.settings.fail_on
    if fail_on and not model:
        raise RequestError("--fail-on needs a model to run.", "Add --model.")
    environment.check_model(ctx)
    a, b = (open_artifact(fetch.result(ctx, text)) for text in (first, second))
    found: dict[str, Any] = {
        "compared": [each.wheels[0].path.name for each in (a, b)],
        "differences": differences.between(a, b),
        "model": model,
        "answers": None,
        "speed": {},
    }
    if model:
        with ctx.stage("run"), installed(ctx, a, b) as one, installed(ctx, b, a) as two:
            found |= turns.run(ctx, [one, two], environment.model_folder(ctx, one.shared, model))
    faults = ["its answers differ"] if "answers" in fail_on and found["answers"]["changed"] else []
    if "speed" in fail_on:
        faults += [
            f"it is slower in {name}" for name, row in found["speed"].items() if row["slower"]
        ]
    if faults:
        message = f"B is not as good as A: {', and '.join(faults)}."
        raise CheckError(message, "The differences above may show why.", report=found)
    return found
