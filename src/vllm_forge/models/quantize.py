"""The sizes of a 16-bit checkpoint that the wheel quantises while it loads."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import replace

from vllm_forge.models.checkpoint import Checkpoint
from vllm_forge.models.config import Section
from vllm_forge.models.model import Model, Weights

ABILITY = "quantize"
BITS = {"int8": 8.5, "int4": 4.5}
"""For each parameter, with its share of the scales. The output layer always takes int8."""
_WITH_OUTPUT_LAYER = ("generation", "vision", "speech")
_LAYER = re.compile(r".*?\.[0-9]+\.")


def _largest_layer(matrices: int, text: Section, stored: Checkpoint) -> int:
    sizes: Counter[str] = Counter()
    for name, tensor in stored.tensors.items():
        if layer := _LAYER.match(name):
            sizes[layer[0]] += math.prod(tensor.shape)
    layers = text.number("num_hidden_layers", "n_layer", "num_layers", default=1)
    return max(sizes.values(), default=matrices // layers)


def applied(mode: str, model: Model, config: Section, stored: Checkpoint) -> Model:
    layout, text = model.layout, config.text
    matrices, untied = sum(layout.matrices.values()), 0
    if layout.kind in _WITH_OUTPUT_LAYER and not layout.tied:
        hidden = text.number("hidden_size", "n_embd", default=0)
        untied = hidden * text.number("vocab_size", default=0)
    packed = (matrices * BITS[mode] + (layout.tied + untied) * BITS["int8"]) / 8
    weights = Weights(
        max(0, model.weights.values - matrices - untied),
        model.weights.packed_bytes + int(packed),
        loading=max(untied, _largest_layer(matrices, text, stored)),
    )
    return replace(model, layout=replace(layout, tied=0), weights=weights)
