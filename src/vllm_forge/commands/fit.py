"""`fit`: whether and how a model runs here."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from vllm_forge.backends.hosts import assess
from vllm_forge.context import Context
from vllm_forge.errors import RequestError
from vllm_forge.host.resources import GIB
from vllm_forge.installing import installation
from vllm_forge.models.config import UnknownShape
from vllm_forge.models.fit import choose
from vllm_forge.serving import launch


def fit(ctx: Context, name: str) -> dict[str, Any]:
    judged = assess(ctx, name, installation.find(ctx.settings.prefix))
    here, chosen = judged.machine, launch.overrides(ctx, launch.theirs(()), judged.machine)
    try:
        model = judged.model
    except UnknownShape as error:
        if judged.support.runs is False:
            reason, advice = judged.support.reason or "", judged.support.advice
            raise RequestError(reason, advice, report=judged.verdict) from error
        if judged.stored:
            size = judged.stored.bytes_in(judged.config.dtype) / GIB
            error.message += f" Its weights alone take {size:.2f} GiB as they are stored."
        raise
    found = choose(model, here, judged.support.dtypes, chosen)
    return (
        asdict(found)
        | judged.verdict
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
