"""`fit`: whether and how a model runs here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from vllm_forge import backends
from vllm_forge.context import Context
from vllm_forge.errors import HostError, RequestError
from vllm_forge.host.resources import GIB
from vllm_forge.serving import ask_vllm, hubs, installation, launch
from vllm_forge.serving.assessment import Assessment
from vllm_forge.serving.checkpoint import Checkpoint
from vllm_forge.serving.config import UnknownShape
from vllm_forge.serving.fit import choose
from vllm_forge.serving.installation import Installation
from vllm_forge.serving.machine import Machine
from vllm_forge.wheels.manifest import Manifest


def verdict(judged: Assessment) -> dict[str, Any]:
    found = judged.support
    return {
        "runs": found.runs,
        "reason": f"{found.reason} {found.advice}".strip() if found.reason else None,
    }


def machine(ctx: Context, installed: Manifest | None) -> Machine:
    asked = [backends.for_result(installed)] if installed else reversed(backends.every())
    if found := next(filter(None, (backend.machine(ctx, installed) for backend in asked)), None):
        return found
    raise HostError("None of vLLM's kernels runs on this host.", "`doctor` says why.")


def assess(
    ctx: Context, name: str, installed: Installation | None, further: Sequence[str] = ()
) -> Assessment:
    """`further` are options of `vllm serve`."""
    given = launch.theirs(further)
    place = hubs.locate(ctx, name, given.revision)
    here = machine(ctx, installed.record if installed else None)
    chosen = launch.overrides(ctx, given, here)

    def ask(place: hubs.Place, stored: Checkpoint, dtype: str) -> ask_vllm.Answer:
        assert installed is not None
        backend, env = backends.for_result(installed.record), launch.environment(ctx, installed)
        try:
            backend.check_hardware(ctx, installed.record)
            env = backend.server_environment(ctx, installed.venv, (), env)
        except HostError as error:
            return ask_vllm.Answer(unknown=error.message)
        words = [*([] if chosen.compiles else ["--enforce-eager"]), *further, f"--dtype={dtype}"]
        return ask_vllm.ask(ctx, installed, env, place, stored, words)

    return Assessment(ctx, place, here, installed, ask, chosen.dtype, launch.features(given))


def fit(ctx: Context, name: str) -> dict[str, Any]:
    judged = assess(ctx, name, installation.find(ctx.settings.prefix))
    here, chosen = judged.machine, launch.overrides(ctx, launch.theirs(()), judged.machine)
    try:
        model = judged.model
    except UnknownShape as error:
        if judged.support.runs is False:
            reason, advice = judged.support.reason or "", judged.support.advice
            raise RequestError(reason, advice, report=verdict(judged)) from error
        if judged.stored:
            size = judged.stored.bytes_in(judged.config.dtype) / GIB
            error.message += f" Its weights alone take {size:.2f} GiB as they are stored."
        raise
    found = choose(model, here, judged.support.dtypes, chosen)
    return (
        asdict(found)
        | verdict(judged)
        | {
            "model": name,
            "kind": model.layout.kind,
            "kernels": here.name,
            "parameters": model.layout.parameters,
            "model_max_context": model.layout.max_context,
            "remote_code": "auto_map" in judged.config.values,
            "estimated": model.estimated,
        }
    )
