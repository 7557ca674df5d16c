"""Use vLLM's own kernel for a norm, in place of eight operators. Added to vLLM by vllm-forge."""

from typing import Any

import torch
from vllm import _cpu_variant


def fits(x: Any, weight: Any, variance_size: int | None) -> bool:
    """torch's compiler joins the operators by itself."""
    if "norms" not in _cpu_variant.TUNING or torch.compiler.is_compiling():
        return False
    is_plain = weight is not None and variance_size is None and weight.shape == x.shape[-1:]
    return bool(
        is_plain and x.is_cpu and x.numel() and x.dtype == weight.dtype and len(weight) % 16 == 0
    )


def norm(x: Any, weight: Any, epsilon: float) -> Any:
    out = x.new_empty(x.shape)
    torch.ops._C.rms_norm(out, x.contiguous(), weight.contiguous(), epsilon)
    return out
