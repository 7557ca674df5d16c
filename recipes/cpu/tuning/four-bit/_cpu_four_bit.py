"""Dense layers in AWQ and GPTQ. Added to vLLM by vllm-forge.

vLLM has already brought these formats into one, and this takes over from there.
"""

from typing import Any

from vllm import _cpu_variant
from vllm._cpu_matrix import Matrix, nibbles, release


def take_over(kernel: Any, layer: Any) -> bool:
    config = kernel.config
    has_order = getattr(config, "has_g_idx", False)
    is_suitable = not has_order and (config.group_size < 0 or config.group_size % 8 == 0)
    if "four-bit" not in _cpu_variant.TUNING or _cpu_variant.has_amx_for(config.act_type):
        return False
    if not is_suitable and "avx512" in _cpu_variant.FEATURES:
        return False
    if not is_suitable:
        raise NotImplementedError(
            "On this CPU, 4-bit weights need groups of a multiple of 8 inputs, without desc_act."
        )
    values, scales = (getattr(layer, name).data.t() for name in (kernel.w_q_name, kernel.w_s_name))
    zeros = nibbles(getattr(layer, kernel.w_zp_name).data).t() if config.zero_points else None
    layer.cpu_matrix = Matrix.of("int4", values, scales, config.group_size, zeros)
    release(layer, kernel.w_q_name, kernel.w_s_name)
    return True
