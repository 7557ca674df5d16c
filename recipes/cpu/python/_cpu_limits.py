"""What the CPU kernels for quantised weights cannot compute. Added to vLLM by vllm-forge."""

from functools import cache

import torch


def need_16_bits(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"On a CPU, these quantised weights do not run in {dtype}. "
            "Use --dtype bfloat16 or --dtype float16."
        )


def need_whole_groups(inputs: int, group: int) -> None:
    """The kernels take the size of a group as the inputs divided by the number of scales."""
    if group > 0 and inputs % group:
        raise ValueError(
            f"A worker would get {inputs} inputs of a quantised layer, which splits a group of "
            f"{group}. Use a smaller --tensor-parallel-size, or weights with smaller groups."
        )


@cache
def need_whole_sums() -> None:
    """Asks oneDNN itself, since a variable can keep it from using the VNNI that a CPU has."""
    size, kernels = 64, torch.ops._C
    largest = torch.full((size, size), 127, dtype=torch.int8)
    ones = torch.ones(size, 1, dtype=torch.float32)
    sums = torch.empty(size, size, dtype=torch.float32)
    handler = kernels.create_onednn_scaled_mm_handler(largest.t(), ones, sums.dtype, True, False, 1)
    kernels.onednn_scaled_mm(sums, largest, ones, None, None, None, torch.tensor(handler))
    kernels.release_dnnl_matmul_handler(handler)
    if (sums != size * 127 * 127).any():
        raise ValueError(
            "Without VNNI, the sums of oneDNN's int8 products overflow, so W8A8 would give wrong "
            "answers. Use a wheel that vllm-forge builds with the tuning `eight-bit`."
        )
