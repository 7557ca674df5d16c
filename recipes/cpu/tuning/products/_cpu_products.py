"""Fast 16-bit linear layers for a CPU that has no 16-bit products. Added to vLLM by vllm-forge."""

from functools import cache
from typing import Any

import torch
from vllm import _cpu_variant


def _shape(x: Any, weight: Any, bias: Any) -> Any:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@cache
def _operator() -> Any:
    torch.library.register_fake("_C::linear_16bit", _shape)  # for torch.compile
    return torch.ops._C.linear_16bit.default


def take_over(layer: Any) -> bool:
    """The layer keeps its weight as it is, so all that reads the weight still works."""
    weight = layer.weight
    is_suitable = weight.ndim == 2 and weight.numel() and not weight.is_meta
    is_narrow = weight.dtype in (torch.bfloat16, torch.float16)
    if not ("products" in _cpu_variant.TUNING and is_suitable and is_narrow):
        return False
    weight.data = weight.data.contiguous()
    layer.cpu_linear = _operator()
    return True
