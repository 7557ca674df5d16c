"""Time attention and experts in bfloat16, in milliseconds. `argv[1]` is a file for the answer."""

import json
import sys
import timeit
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

DTYPE = torch.bfloat16


def attention(requests: int, new: int, seen: int) -> Callable[[], object]:
    """With the heads of Llama 3.2 1B."""
    heads, kv_heads, size, block = 32, 8, 64, 128
    table = torch.arange(requests * seen // block, dtype=torch.int32).view(requests, -1)
    keys, values = torch.randn(2, table.numel(), kv_heads, block, size, dtype=DTYPE)
    query, out = torch.randn(2, requests * new, heads, size, dtype=DTYPE)
    given = {
        "num_req": requests,
        "num_heads_q": heads,
        "num_heads_kv": kv_heads,
        "head_dim": size,
        "query": query,
        "key_cache": keys,
        "value_cache": values,
        "output": out,
        "dtype": DTYPE,
        "casual": True,
        "causal": True,
        "enable_kv_split": True,
        "isa_hint": "vec",
        "window_size": -1,
        "sliding_window_size": -1,
        "scale": 0.125,
        "softcap": 0.0,
        "seq_lens": torch.full((requests,), seen, dtype=torch.int32),
        "query_start_loc": torch.arange(requests + 1, dtype=torch.int32) * new,
        "block_table": table,
    }

    def call(operator: Any) -> object:
        names = operator._schema.arguments
        return operator(*(given.get(each.name, each.default_value) for each in names))

    given["scheduler_metadata"] = call(torch.ops._C.get_scheduler_metadata.default)
    return lambda: call(torch.ops._C.cpu_attention_with_kv_cache.default)


def experts(tokens: int) -> Callable[[], object]:
    """Those of Qwen3-30B-A3B, but only 16 of them."""
    up, down = (torch.randn(16, *shape, dtype=DTYPE) / 40 for shape in ((1536, 2048), (2048, 768)))
    x, out = torch.randn(2, tokens, 2048, dtype=DTYPE)
    shares, chosen = torch.rand(tokens, 16).topk(8)
    given = (out, x, up, down, None, None, shares, chosen.int(), False, "silu", "vec")
    return lambda: torch.ops._C.cpu_fused_moe(*given)


if __name__ == "__main__":
    package = find_spec("vllm")
    assert package and package.origin
    torch.ops.load_library(next(Path(package.origin).parent.glob("_C_AVX2.*")))
    torch.manual_seed(0)
    cases = {
        "attention, a prompt of 1,024 tokens": attention(1, 1024, 1024),
        "attention, 16 streams after 1,024 tokens": attention(16, 1, 1024),
        "experts, 1 token": experts(1),
        "experts, 64 tokens": experts(64),
    }
    times = {name: 1e3 * min(timeit.repeat(run, number=1, repeat=5)) for name, run in cases.items()}
    Path(sys.argv[1]).write_text(json.dumps(times), encoding="utf-8")
