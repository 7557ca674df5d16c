"""The kernels that --tuning adds, on seeded shapes that are no multiple of any tile."""

import math
from functools import partial
from typing import Any

import forge_quantized
import torch
from forge_compare import blank, call, expect, expect_product, product_inputs, product_shapes
from forge_report import Mismatch
from torch.nn import functional


def products(dtype: Any) -> None:
    for tokens, inputs, outputs in product_shapes() if dtype != torch.float32 else ():
        x, bias = product_inputs(tokens, inputs, outputs, dtype)
        weight = torch.randn(outputs, inputs).to(dtype)
        for stored in (weight, torch.ops._C.pack_16bit(weight)):
            got = torch.ops._C.linear_16bit(x, stored, bias, outputs)
            expect_product("linear_16bit", got, x, weight.t(), bias)
            if not torch.equal(got[-1], torch.ops._C.linear_16bit(x[-1], stored, bias, outputs)):
                raise Mismatch("linear_16bit gives a token another result when it comes alone")


def _through_experts(x: Any, up: Any, down: Any, shares: Any) -> tuple[Any, Any]:
    """vLLM's result and the right one. Each token goes to every expert."""
    packed, out = [torch.empty_like(up), torch.empty_like(down)], blank(*x.shape, dtype=x.dtype)
    for weight, into in zip((up, down), packed, strict=True):
        torch.ops._C.prepack_moe_weight(weight, into, "vec")
    call(
        "cpu_fused_moe",
        output=out,
        input=x,
        w13=packed[0],
        w2=packed[1],
        w13_bias=None,
        w2_bias=None,
        topk_weights=shares,
        topk_id=torch.arange(len(up), dtype=torch.int32).repeat(len(x), 1),
        skip_weighted=False,
        act="silu",
        isa="vec",
    )
    gate, value = (x.double() @ up.double().mT).chunk(2, dim=-1)
    each = (functional.silu(gate) * value) @ down.double().mT
    return out, (each * shares.t()[..., None]).sum(0)


def experts(dtype: Any) -> None:
    hidden, inner = 288, 96
    up = (torch.randn(2, 2 * inner, hidden) / hidden**0.5).to(dtype)
    down = (torch.randn(2, hidden, inner) / inner**0.5).to(dtype)
    for tokens in (*range(1, 9), 19):
        x, shares = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, 2)
        expect(f"cpu_fused_moe of {tokens} tokens", *_through_experts(x, up, down, shares))


def exp(dtype: Any) -> None:
    """An expert that only multiplies x by SiLU(x) takes it over its whole range, and beyond."""
    if dtype == torch.float32:
        x = torch.cat([torch.linspace(-100, 100, 4094), torch.tensor([-1e9, 1e9])]).view(-1, 32)
        same = torch.eye(32)[None]
        got, wanted = _through_experts(x, same.repeat(1, 2, 1), same, torch.ones(len(x), 1))
        if not torch.allclose(got.double(), wanted, rtol=1e-6, atol=1e-33):
            raise Mismatch("exp() is not accurate")


def rounding(dtype: Any) -> None:
    if dtype == torch.bfloat16:
        x, residual = torch.randn(2, 5, 512).to(dtype)
        wanted = x + residual
        torch.ops._C.fused_add_rms_norm(x, residual, torch.ones(512, dtype=dtype), 1e-6)
        if not torch.equal(residual, wanted):
            raise Mismatch("a sum is not rounded to the nearest bfloat16")


def _gumbel_noise(seeds: Any, positions: Any, size: int) -> Any:
    """vLLM's noise comes from MurmurHash3 of the seed, the position and the token."""
    low = 0xFFFFFFFF

    def rotated(word: Any, by: int) -> Any:
        return ((word & low) << by | (word & low) >> 32 - by) & low

    state: Any = 0
    for key in (seeds[:, None], seeds[:, None] >> 32, positions[:, None], torch.arange(size)):
        mixed = rotated((key & low) * 0xCC9E2D51, 15) * 0x1B873593
        state = (rotated(state ^ mixed, 13) * 5 + 0xE6546B64) & low
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & low
    return -(-(-(state.double() + 0.5) / 2**32).log1p()).log()


def sampling(dtype: Any) -> None:
    rows, size = 64, 4099
    logits = (torch.randn(rows, size) * torch.rand(rows, 1) * 4).to(dtype)
    logits[1, :-2], logits[2, 5] = -math.inf, math.nan
    seeds, positions = torch.randint(-(2**62), 2**62, (rows,)), torch.randint(9999, (rows,))
    for heat in (0, 0.7):
        given = (torch.arange(rows), torch.full((rows,), float(heat)), seeds, positions)
        got = torch.ops._C.gumbel_sample_cpu(logits, *given, True, False, False)
        scores = logits.double().nan_to_num(-math.inf, neginf=-math.inf)
        if heat:
            scores = scores / heat + _gumbel_noise(seeds, positions, size)
        if not (scores.amax(1) - scores[torch.arange(rows), got] < 1e-4).all():
            raise Mismatch(f"sampling with a temperature of {heat} passes over the best token")


TUNED = {each.__name__: each for each in (exp, rounding, experts, products, sampling)} | {
    "four-bit": partial(forge_quantized.check, ("int4", "fp4")),
    "eight-bit": partial(forge_quantized.check, ("int8", "fp8")),
    "quantize": forge_quantized.quantize,
}
