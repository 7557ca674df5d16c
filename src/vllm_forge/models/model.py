"""What decides the memory that a model takes. Sizes count values; a dtype makes them bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_forge.models.config import BYTES


@dataclass(frozen=True)
class Layout:
    parameters: int
    kv_values: int
    """For one token, in all layers. A sliding window counts in full."""
    heads: int
    kv_heads: int
    widest: int
    """Values that one token takes in the widest part of a layer."""
    max_context: int
    kind: str = "generation"
    """The kind of request that it answers; see KINDS in client.py."""
    matrices: Mapping[str, int] = field(default_factory=dict)
    """The parameters of `attention`, `feed_forward` and `experts`, which can be quantised."""
    tied: int = 0
    """The parameters that serve both as the embedding and as the output matrix."""
    state_values: int = 0
    """What each request holds beside its KV: the states of its layers, or an encoder's output."""
    growing_values: int = 0
    """How those states grow with each token."""
    kv_value_bytes: int | None = None
    """If the KV cache has a dtype of its own."""
    block: int = 128
    """Tokens. The KV cache comes in blocks of this many, and vLLM keeps one for itself."""
    chunked: bool = True
    """Whether a long prompt goes through the model in parts."""
    divided_inputs: int = 0
    """The greatest common divisor of the numbers of inputs that workers share out."""


@dataclass(frozen=True)
class Weights:
    values: int
    """Those that are converted to the dtype in which the model runs."""
    packed_bytes: int = 0
    """Of the quantised ones, with their scales."""
    loading: int = 0
    """The values that are there besides, until they have been quantised."""

    def bytes_in(self, dtype: str) -> int:
        return self.packed_bytes + self.values * BYTES[dtype]


@dataclass(frozen=True)
class Model:
    layout: Layout
    weights: Weights
    dtype: str
    """That of its checkpoint."""
    estimated: tuple[str, ...] = ()
    """The keys of `fit` that come from our formulas, and not from the checkpoint or from vLLM."""
    group: int = 0
    """How many inputs have the same scale, if the weights are quantised in groups."""

    def splits_a_group(self, workers: int) -> bool:
        return bool(
            workers > 1 and self.group and self.layout.divided_inputs % (workers * self.group)
        )
