"""`--quantization int8` and `int4`, for a 16-bit checkpoint. Added to vLLM by vllm-forge.

vLLM's loader keeps a layer's tensors until it has all of them, and then has that layer converted.
"""

import re
from typing import Any

import torch
from vllm._cpu_experts import ACTIVATIONS, Experts
from vllm._cpu_matrix import Matrix, release
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

_KEPT = re.compile(r"vis(ual|ion)|audio|projector|connector|router|(gate|kv_b_proj|score)$")
"""Encoders, routers and small heads lose the most. Latent attention reads its weight itself."""


class _Dense(OnlineLinearBase):  # type: ignore[misc]
    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.numel():  # vLLM calls this again when the whole model is loaded
            layer.cpu_matrix = Matrix.quantize(layer.weight.data, self.bits)
            release(layer, "weight")

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return layer.cpu_matrix.multiply(x, bias)


class _Experts(Experts, OnlineMoEMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, bits: int) -> None:
        super().__init__(layer.moe_config)
        self.bits = bits
        if (activation := layer.activation.value) not in ACTIVATIONS:
            raise NotImplementedError(f"Experts with {activation} cannot be quantised here.")

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.w13_weight.numel():
            weights = (layer.w13_weight.data, layer.w2_weight.data)
            layer.cpu_matrices = tuple(Matrix.quantize(each, self.bits) for each in weights)
            release(layer, "w13_weight", "w2_weight")


class _Output(QuantizeMethodBase):  # type: ignore[misc]
    """Always 8 bits. Some models use the embedding itself as their output layer."""

    create_weights = UnquantizedEmbeddingMethod.create_weights
    embedding = UnquantizedEmbeddingMethod.embedding

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.cpu_matrix = None
        if isinstance(layer, ParallelLMHead):
            layer.cpu_matrix = Matrix.quantize(layer.weight.data, 8)
            release(layer, "weight")

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        if layer.cpu_matrix is None:
            layer.cpu_matrix = Matrix.quantize(layer.weight.data, 8)
        return layer.cpu_matrix.multiply(x, bias)


class Int8(QuantizationConfig):  # type: ignore[misc]
    bits = 8

    @classmethod
    def get_name(cls) -> str:
        return f"int{cls.bits}"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: Any) -> Any:
        raise ValueError(f"--quantization int{cls.bits} is for weights that are not yet quantised.")

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if _KEPT.search(prefix) else _Dense(self.bits)
        if isinstance(layer, RoutedExperts):
            return _Experts(layer, self.bits)
        return _Output() if isinstance(layer, VocabParallelEmbedding) else None


class Int4(Int8):
    bits = 4


CONFIGS = {"int8": Int8, "int4": Int4}
