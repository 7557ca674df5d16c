"""AWQ and GPTQ layers for a CPU without AVX-512. Added to vLLM by vllm-forge.

vLLM has already brought both formats into one, and this takes over from there.
"""

from functools import cache
from typing import Any

import torch
from vllm import _cpu_variant, envs

IS_USED = "four-bit" in _cpu_variant.TUNING
_PANEL = 32
"""As in linear_4bit.h, which describes the layout."""


def _shape(x: Any, weight: Any, scales: Any, zeros: Any, bias: Any, outputs: int, _: bool) -> Any:
    return x.new_empty((*x.shape[:-1], outputs))


@cache
def _register() -> None:
    torch.library.register_fake("_C::linear_4bit", _shape)  # for torch.compile


def _panels(matrix: Any) -> Any:
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % _PANEL))
    return padded.unflatten(1, (-1, _PANEL)).transpose(0, 1).contiguous()


def prepare(kernel: Any, layer: Any) -> None:
    config = kernel.config
    if getattr(config, "has_g_idx", False) or (config.group_size > 0 and config.group_size % 8):
        raise NotImplementedError(
            "On this CPU, 4-bit weights need groups of a multiple of 8 inputs, without desc_act."
        )
    _register()
    weight, scales = getattr(layer, kernel.w_q_name), getattr(layer, kernel.w_s_name)
    zeros = torch.full_like(scales.data, config.weight_type.bias)
    if config.zero_points:  # eight outputs to a word
        words = getattr(layer, kernel.w_zp_name).data
        zeros += (words.unsqueeze(-1) >> torch.arange(0, 32, 4) & 15).flatten(1)
    weight.data = _panels(weight.data)
    scales.data = _panels(scales.data.to(config.act_type))
    layer.four_bit_rounds = envs.VLLM_CPU_INT4_W4A8
    layer.four_bit_zeros = _panels(zeros.to(config.act_type))


def multiply(kernel: Any, layer: Any, x: Any, bias: Any) -> Any:
    weight, scales = getattr(layer, kernel.w_q_name), getattr(layer, kernel.w_s_name)
    outputs = kernel.config.partition_weight_shape[1]
    zeros, rounds = layer.four_bit_zeros, layer.four_bit_rounds
    return torch.ops._C.linear_4bit(x, weight, scales, zeros, bias, outputs, rounds)
