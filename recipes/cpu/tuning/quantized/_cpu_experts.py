"""Runs a layer of quantised experts. Added to vLLM by vllm-forge."""

from typing import Any

import torch
from torch.nn import functional

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "silu_no_mul", "gelu_no_mul", "relu2_no_mul")


def _activate(layer: Any, x: Any) -> Any:
    from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation

    name, limit = layer.activation.value, layer.swiglu_limit
    if name == "swigluoai":  # gpt-oss, whose gates and values take turns
        gate, value = x[:, ::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
        return (gate * (1.702 * gate).sigmoid() * (value + 1)).to(x.dtype)
    if name == "silu" and limit is not None:
        gate, value = x.chunk(2, dim=1)
        return functional.silu(gate.clamp(max=limit)) * value.clamp(-limit, limit)
    out = x.new_empty(len(x), x.shape[1] // (1 + layer.activation.is_gated))
    return apply_moe_activation(layer.activation, out, x)


class Experts:
    """For a method of vLLM's, in front of its class. The layer's `cpu_matrices` do the work."""

    is_monolithic = accepts_quantized_input = supports_pre_processed_weights = False
    supports_eplb = supports_expert_substitution = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def apply(
        self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *_: Any, **__: Any
    ) -> Any:
        up, down = layer.cpu_matrices
        if layer.expert_map is not None:  # it gives -1 for an expert of another worker
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        shares = topk_weights.to(x.dtype)
        if layer.apply_router_weight_on_input:
            x, shares = (x[:, None] * shares[..., None]).flatten(0, 1), torch.ones_like(shares)
        inner = _activate(layer, up.multiply(x, getattr(layer, "w13_bias", None), topk_ids))
        each = down.multiply(inner, getattr(layer, "w2_bias", None), topk_ids)
        rows = torch.arange(len(each)).view_as(shares)
        return functional.embedding_bag(rows, each, mode="sum", per_sample_weights=shares)
