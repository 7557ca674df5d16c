"""Fast 16-bit linear layers for an x86 CPU without AMX. Added to vLLM by vllm-forge."""

from functools import cache
from typing import Any

import torch
from vllm import _cpu_variant
from vllm.platforms import current_platform


def _shape(x: Any, weight: Any, bias: Any, outputs: int) -> Any:
    return x.new_empty((*x.shape[:-1], outputs))


@cache
def _operator() -> Any:
    torch.library.register_fake("_C::linear_16bit", _shape)  # for torch.compile
    return torch.ops._C.linear_16bit.default


def take_over(layer: Any, remove_weight: bool) -> bool:
    """A weight that vLLM still needs, such as an embedding, is read where it lies."""
    weight = layer.weight
    is_suitable = weight.ndim == 2 and weight.numel() and not weight.is_meta
    is_narrow = weight.dtype in (torch.bfloat16, torch.float16)
    if current_platform.is_zen_cpu():  # the user has installed zentorch for these layers
        return False
    has_half_tiles = "amx" in _cpu_variant.FEATURES and torch.cpu._is_amx_fp16_supported()
    if has_half_tiles or _cpu_variant.has_amx_for(weight.dtype):
        return False
    if not ("products" in _cpu_variant.TUNING and is_suitable and is_narrow):
        return False
    multiply, outputs = _operator(), len(weight)
    if remove_weight:
        packed = torch.ops._C.pack_16bit(weight.data)
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
        layer.cpu_linear = lambda x, _, bias: multiply(x, packed, bias, outputs)
    else:
        layer.cpu_linear = lambda x, stored, bias: multiply(x, stored, bias, outputs)
    return True
