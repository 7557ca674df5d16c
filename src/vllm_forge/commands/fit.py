"""`fit`: whether and how a model runs here."""

from __future__ import annotations

from typing import Any

from vllm_forge.backends.hosts import assess
from vllm_forge.context import Context
from vllm_forge.host.resources import GIB
from vllm_forge.installing import installation
from vllm_forge.models.config import UnknownShape
from vllm_forge.serving import launch, sizing

_SIZES = (
    "kind dtype parameters weights_bytes kv_bytes_per_token kv_cache_bytes max_context context "
    "model_max_context peak_bytes free_bytes fits tensor_parallel_size nodes threads users "
    "tokens_per_user"
)


def fit(ctx: Context, name: str) -> dict[str, Any]:
    judged = assess(ctx, name, installation.find(ctx.settings.prefix))
    known = {"model": name, "kernels": judged.machine.name, **judged.verdict}
    known["remote_code"] = "auto_map" in judged.config.values
    known |= {"quantize": judged.quantize, "fits_with_quantize": []}
    try:
        model = judged.model
    except UnknownShape as error:
        if judged.support.runs is False:
            return known | dict.fromkeys(_SIZES.split()) | {"estimated": []}
        if judged.stored:
            size = judged.stored.bytes_in(judged.config.dtype) / GIB
            error.message += f" Its weights alone take {size:.2f} GiB as they are stored."
        raise
    chosen = launch.overrides(ctx, launch.theirs(()), judged.machine)
    found = sizing.best_fit(judged, chosen)
    return {
        **known,
        **found.describe(),
        "fits_with_quantize": sizing.fits_with(judged, chosen, found),
        "kind": model.layout.kind,
        "parameters": model.layout.parameters,
        "model_max_context": model.layout.max_context,
        "estimated": model.estimated,
    }
