"""`fit`: whether and how a model runs here."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from vllm_forge.context import Context
from vllm_forge.serving import hubs, installation, machine, model
from vllm_forge.serving.fit import Fit, Wishes, choose


def describe(found: Fit) -> dict[str, Any]:
    return asdict(found) | {"tensor_parallel_size": len(found.nodes)}


def fit(ctx: Context, name: str) -> dict[str, Any]:
    sizes = model.read(hubs.locate(ctx, name).config)
    installed = installation.find(ctx.settings.prefix)
    here = machine.probe(ctx, installed.record if installed else None)
    found = choose(sizes, here, Wishes(ctx.settings.dtype, ctx.settings.context))
    return describe(found) | {
        "model": name,
        "kernels": here.name,
        "parameters": sizes.parameters,
        "model_max_context": sizes.max_context,
        "remote_code": sizes.remote_code,
    }
