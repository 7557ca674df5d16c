"""Microseconds for each of oneDNN's matrix products, through the best kernels that load here."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

# Rows, and the weight's inputs and outputs: SmolLM2-135M's layers, and a 7B model's.
SHAPES = [(1, 576, 192), (1, 576, 1536), (16, 576, 1536), (256, 576, 1536), (1, 4096, 4096)]
SHAPES += [(128, 4096, 4096)]
ROUNDS = 20
"""A shared machine slows down for seconds on end, so each product counts at its best round."""


def microseconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    began = time.perf_counter()
    while time.perf_counter() - began < 0.05:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 4 :]) * 1e6


def product(dtype: torch.dtype, rows: int, k: int, n: int) -> Callable[[], object]:
    ops = torch.ops._C
    if dtype == torch.int8:
        x, weight = (torch.randint(-20, 20, (size, k), dtype=dtype) for size in (rows, n))
        handler = ops.create_onednn_scaled_mm_handler(
            weight.t(), torch.rand(n, 1), torch.float32, True, False, 8
        )
        operands = (torch.empty(rows, n), x, torch.rand(rows, 1), None, None, None)
        return partial(ops.onednn_scaled_mm, *operands, torch.tensor(handler))
    x, weight = torch.randn(rows, k).to(dtype), torch.randn(n, k).to(dtype)
    handler = torch.tensor(ops.create_onednn_mm_handler(weight.t(), 8))
    return partial(ops.onednn_mm, torch.empty(rows, n, dtype=dtype), x, None, handler)


if __name__ == "__main__":
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    dtypes = [torch.float32, torch.int8]
    dtypes += [torch.bfloat16] if torch.cpu._is_avx512_supported() else []
    calls = {
        f"{dtype} {'x'.join(map(str, shape))}, us": product(dtype, *shape)
        for dtype in dtypes
        for shape in SHAPES
    }
    rounds = [{name: microseconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    found = {name: min(each[name] for each in rounds) for name in calls}
    Path(sys.argv[1]).write_text(json.dumps(found), encoding="utf-8")
