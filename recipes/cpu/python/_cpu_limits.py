"""What the CPU kernels for quantised weights cannot compute. Added to vLLM by vllm-forge."""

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
