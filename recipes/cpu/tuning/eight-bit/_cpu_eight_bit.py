"""Dense layers in W8A8. Added to vLLM by vllm-forge.

The inputs get a scale for every 32 of them, so a checkpoint's own scale for inputs is not needed.
"""

from typing import Any

import torch
from vllm import _cpu_variant
from vllm._cpu_matrix import Matrix, release


def take_over(kernel: Any, layer: Any) -> bool:
    has_faster = _cpu_variant.has_amx_for(getattr(layer, "params_dtype", None)) or (
        "i8mm" in _cpu_variant.FEATURES and hasattr(torch.ops._C, "onednn_scaled_mm")
    )
    if "eight-bit" not in _cpu_variant.TUNING or has_faster:
        return False
    names = kernel.layer_param_names[:2]
    values, scales = (getattr(layer, name).data for name in names)
    scales = scales.flatten()
    if len(scales) != len(values):  # one for each of the layers that vLLM has joined
        scales = scales.repeat_interleave(torch.tensor(layer.logical_widths))
    layer.cpu_matrix = Matrix.of("int8", values, scales[:, None], -1)
    kernel.linear_method = lambda layer, x, bias=None: layer.cpu_matrix.multiply(x, bias)
    release(layer, *names)
    return True
