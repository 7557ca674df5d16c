"""Load one kernel library, and compare its kernels with plain torch in each dtype.

vLLM itself is not imported, so this works for any wheel and is quick enough to emulate.
"""

import ctypes
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from forge_compare import TOLERANCE, blank, call, expect
from forge_report import Mismatch, NotRun, arguments, check, mapped_files, report
from forge_tuned import TUNED
from torch.nn import functional

# vLLM's attention kernels approximate exp().
ATTENTION_TOLERANCE = TOLERANCE | {torch.float32: 2e-3}
NATIVE = {torch.bfloat16: {"avx512bf16", "amxbf16", "bf16"}, torch.float16: {"avx512fp16"}}
PR_SVE_GET_VL = 51


def activation(dtype: Any) -> None:
    x = torch.randn(7, 1024).to(dtype)
    gate, up = x.double().chunk(2, dim=-1)
    for name, function in (
        ("silu_and_mul", functional.silu),
        ("gelu_and_mul", functional.gelu),
        ("gelu_tanh_and_mul", partial(functional.gelu, approximate="tanh")),
    ):
        out = blank(7, 512, dtype=dtype)
        getattr(torch.ops._C, name)(out, x)
        expect(name, out, function(gate) * up)
    if dtype == torch.bfloat16 and hasattr(torch.ops._C, "activation_lut_bf16"):
        out = blank(*x.shape, dtype=dtype)
        torch.ops._C.activation_lut_bf16(out, x, "gelu")
        expect("activation_lut_bf16", out, functional.gelu(x.double()))


def norm(dtype: Any) -> None:
    x, residual, weight = (torch.randn(s).to(dtype) for s in ((7, 512), (7, 512), (512,)))
    x, residual = 3 * x, 2 * residual

    def reference(value: Any) -> Any:
        return functional.rms_norm(value, (512,), weight.double(), 1e-6)

    out = blank(7, 512, dtype=dtype)
    torch.ops._C.rms_norm(out, x, weight, 1e-6)
    expect("rms_norm", out, reference(x.double()))
    total = x.double() + residual.double()
    torch.ops._C.fused_add_rms_norm(x, residual, weight, 1e-6)
    expect("fused_add_rms_norm", x, reference(total))
    expect("fused_add_rms_norm's residual", residual, total)


def rotary(dtype: Any) -> None:
    head = 64
    angles = torch.outer(torch.arange(128.0), 1e4 ** -(torch.arange(0, head, 2) / head))
    table = torch.cat([angles.cos(), angles.sin()], dim=-1).to(dtype)
    positions = torch.tensor([0, 1, 5, 77, 127])
    cos, sin = table[positions].double().unsqueeze(1).chunk(2, dim=-1)

    def rotated(x: Any, neox: bool) -> Any:
        heads = x.double().view(len(positions), -1, head)
        a, b = heads.chunk(2, dim=-1) if neox else (heads[..., ::2], heads[..., 1::2])
        pair = (a * cos - b * sin, b * cos + a * sin)
        return (torch.cat(pair, dim=-1) if neox else torch.stack(pair, dim=-1)).flatten(1)

    for neox in (True, False):
        query, key = (torch.randn(len(positions), n * head).to(dtype) for n in (4, 2))
        wanted = rotated(query, neox), rotated(key, neox)
        torch.ops._C.rotary_embedding(positions, query, key, head, table, neox)
        expect("rotary_embedding's query", query, wanted[0])
        expect("rotary_embedding's key", key, wanted[1])


def _attention(dtype: Any, isa: str, head: int, cap: float = 0.0) -> None:
    """A prefill, a continued prefill and a decode in one batch, over scattered cache blocks."""
    heads, kv_heads, block, per_sequence = 4, 2, 32, 3
    scale = 16.0 if cap else head**-0.5  # scores so far beyond the cap that exp() overflows
    new, seen = [37, 9, 1], [37, 70, 96]
    blocks = len(seen) * per_sequence
    table = torch.randperm(blocks, dtype=torch.int32).view(len(seen), per_sequence)
    slots = (table.long().unsqueeze(-1) * block + torch.arange(block)).flatten(1)
    keys, values = torch.randn(2, blocks * block, kv_heads, head).to(dtype)
    query = torch.randn(sum(new), heads, head).to(dtype)
    key_cache, value_cache = torch.zeros(2, blocks, kv_heads, block, head, dtype=dtype)
    out = blank(*query.shape, dtype=dtype)
    batch = {
        "key_cache": key_cache,
        "value_cache": value_cache,
        "seq_lens": torch.tensor(seen, dtype=torch.int32),
        "query_start_loc": torch.tensor([0, *new]).cumsum(0).int(),
        "dynamic_causal": None,
    }
    call(
        "cpu_attn_reshape_and_cache",
        **batch,
        key=keys,
        value=values,
        slot_mapping=torch.arange(blocks * block),
        isa=isa,
    )
    schedule = call(
        "get_scheduler_metadata",
        **batch,
        num_req=len(seen),
        num_heads_q=heads,
        num_heads_kv=kv_heads,
        head_dim=head,
        dtype=dtype,
        casual=True,  # upstream's spelling
        causal=True,
        window_size=-1,
        isa_hint=isa,
        enable_kv_split=True,
    )
    call(
        "cpu_attention_with_kv_cache",
        **batch,
        query=query,
        output=out,
        scale=scale,
        causal=True,
        alibi_slopes=None,
        sliding_window_size=-1,
        sliding_window_left=-1,
        sliding_window_right=-1,
        block_table=table,
        softcap=cap,
        scheduler_metadata=schedule,
        s_aux=None,
    )
    wanted = []
    for q, places, length in zip(query.split(new), slots, seen, strict=True):
        mask = torch.ones(len(q), length, dtype=torch.bool).tril(length - len(q))
        k, v = (
            part[places[:length]].double().repeat_interleave(heads // kv_heads, 1).transpose(0, 1)
            for part in (keys, values)
        )
        scores = q.double().transpose(0, 1) @ k.mT * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        wanted.append((scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v).transpose(0, 1))
    expect(
        f"{isa} attention{' with a soft cap' if cap else ''}",
        out,
        torch.cat(wanted),
        ATTENTION_TOLERANCE,
    )


def attention(dtype: Any, neon: bool) -> None:
    _attention(dtype, "vec", 64)
    _attention(dtype, "vec", 64, cap=2.0)
    _attention(dtype, "vec16", 80)
    if neon:
        _attention(dtype, "neon", 64)


def amx() -> None:
    if "amxtile" not in cpu_flags() or not torch.cpu._init_amx():
        raise NotRun("this CPU, or its operating system, does not offer AMX")
    _attention(torch.bfloat16, "amx", 64)
    x, weight = torch.randn(33, 96).bfloat16(), torch.randn(160, 96).bfloat16()
    out, packed = blank(33, 160, dtype=x.dtype), torch.ops._C.convert_weight_packed(weight)
    product = call("weight_packed_linear", out=out, mat1=x, mat2=packed, bias=None, is_vnni=True)
    wanted = x.double() @ weight.double().t()
    expect("weight_packed_linear", out if product is None else product, wanted)


def no_matrix(dtype: Any) -> None:
    if hasattr(torch.ops._C, "create_onednn_mm_handler"):
        raise Mismatch("it has oneDNN's kernels, although its version says otherwise")
    raise NotRun("this wheel has no matrix products of its own, so vLLM uses torch's")


def matrix(dtype: Any) -> str | None:
    k, n = 96, 160
    weight, bias = torch.randn(n, k).to(dtype), torch.randn(n).to(dtype)
    _int8_matrix(dtype)
    try:
        handler = torch.tensor(torch.ops._C.create_onednn_mm_handler(weight.t(), 8))
    except RuntimeError as error:
        # oneDNN offers a 16-bit product only on a CPU that has instructions for it.
        is_refusal = "could not create a primitive descriptor" in str(error)
        if not is_refusal or dtype == torch.float32 or cpu_flags() & NATIVE[dtype]:
            raise
        return str(dtype).removeprefix("torch.")
    # One handler sees the row count and the stride change, stay and return.
    for rows, stride, added in (
        (1, k, None),
        (33, k, bias),
        (33, k, None),
        (33, 2 * k, bias),
        (1, k, bias),
    ):
        x, out = torch.randn(rows, stride).to(dtype)[:, :k], blank(rows, n, dtype=dtype)
        torch.ops._C.onednn_mm(out, x, added, handler)
        wanted = x.double() @ weight.double().t() + (0 if added is None else added.double())
        expect(f"onednn_mm of {rows} rows", out, wanted)
    return None


def _int8_matrix(dtype: Any) -> None:
    """With one scale per token, as a quantised model computes it."""
    k, n = 96, 160
    # Small values: without VNNI, oneDNN's 16-bit partial sums would saturate.
    weight = torch.randint(-20, 20, (n, k), dtype=torch.int8)
    scales = torch.rand(n, 1) / 50 + 0.01
    make = torch.ops._C.create_onednn_scaled_mm_handler
    handler = torch.tensor(make(weight.t(), scales, dtype, True, False, 8))
    for rows in (1, 33, 1):
        x = torch.randint(-20, 20, (rows, k), dtype=torch.int8)
        x_scales, out = torch.rand(rows, 1) / 50 + 0.01, blank(rows, n, dtype=dtype)
        torch.ops._C.onednn_scaled_mm(out, x, x_scales, None, None, None, handler)
        wanted = (x.double() * x_scales) @ (weight.double() * scales).t()
        expect(f"onednn_scaled_mm of {rows} rows", out, wanted)


def load(library: str) -> None:
    torch.ops.load_library(library)
    for runtime in ("libstdc++", "libgomp"):
        copies = sorted(path for path in mapped_files() if Path(path).name.startswith(runtime))
        print(f"{runtime}: {copies}")
        if len(copies) > 1:
            raise Mismatch(f"two copies of {runtime} are loaded: {', '.join(copies)}")


def cpu_flags() -> set[str]:
    """Without underscores. QEMU imitates /proc/cpuinfo for Arm, but not for x86."""
    if platform.machine() == "aarch64":
        length = ctypes.CDLL(None).prctl(PR_SVE_GET_VL, 0, 0, 0, 0) & 0xFFFF
        return {*Path("/proc/cpuinfo").read_text().split(), f"sve{8 * length}"}
    found = (name for name, yes in torch.cpu.get_capabilities().items() if yes)
    return {name.replace("_", "").replace("fma3", "fma") for name in found}


def in_each_dtype(kernel: Callable[[Any], str | None], dtypes: list[str]) -> str | None:
    torch.manual_seed(0)
    if left := [name for dtype in dtypes if (name := kernel(getattr(torch, dtype)))]:
        return f"oneDNN has no {' or '.join(left)} product on this CPU, so vLLM uses another"
    return None


def main() -> None:
    given, have = arguments(), cpu_flags()
    if lacking := [flag for flag in given["cpu_flags"] if flag.replace("_", "") not in have]:
        report("load", "not_run", f"this CPU lacks {', '.join(lacking)}")
    elif check("load", lambda: load(given["library"])):
        kernels: dict[str, Callable[[Any], str | None]] = {
            "activation": activation,
            "norm": norm,
            "rotary": rotary,
            "attention": partial(attention, neon="neon" in given["features"]),
            "matrix": matrix if given["onednn"] else no_matrix,
        }
        kernels |= {name: TUNED[name] for name in given["tuned"]}
        for name, kernel in kernels.items():
            check(name, partial(in_each_dtype, kernel, given["dtypes"]))
        if "amx" in given["features"]:
            check("amx", amx)


if __name__ == "__main__":
    main()
