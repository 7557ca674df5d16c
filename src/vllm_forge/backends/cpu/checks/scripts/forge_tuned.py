"""The kernels that --tuning adds, on seeded shapes that are no multiple of any tile."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from forge_compare import blank, call, expect
from forge_report import Mismatch
from torch.nn import functional

# These sum in float32 and round once, so they may be off by little more than that rounding.
ROUNDED_ONCE = {torch.float16: 6e-4, torch.bfloat16: 4e-3}
PANEL = 32


def _shapes() -> Iterator[list[int]]:
    """Tokens, inputs and outputs. Each size of a tile comes, and each block is crossed."""
    yield from ([1, 1, 1], [2, 4099, 35], [7, 2083, 9], [197, 40, 70])
    for tokens in range(1, 14):
        yield [tokens, int(torch.randint(1, 300, ())), int(torch.randint(1, 100, ()))]


def _inputs(tokens: int, inputs: int, outputs: int, dtype: Any) -> tuple[Any, Any]:
    """Each row of the input ends in NaN, which no sum may reach."""
    x = functional.pad(torch.randn(tokens, inputs), (0, 3), value=math.nan).to(dtype)[:, :inputs]
    return x, torch.randn(outputs).to(dtype) if tokens % 2 else None


def _compare(what: str, got: Any, x: Any, weight: Any, bias: Any) -> None:
    wanted = x.double() @ weight.double() + (0 if bias is None else bias.double())
    expect(f"{what} of {(len(x), *weight.shape)}", got, wanted, ROUNDED_ONCE)


def products(dtype: Any) -> None:
    for tokens, inputs, outputs in _shapes() if dtype in ROUNDED_ONCE else ():
        x, bias = _inputs(tokens, inputs, outputs, dtype)
        weight = torch.randn(outputs, inputs).to(dtype)
        for stored in (weight, torch.ops._C.pack_16bit(weight)):
            got = torch.ops._C.linear_16bit(x, stored, bias, outputs)
            _compare("linear_16bit", got, x, weight.t(), bias)
            if not torch.equal(got[-1], torch.ops._C.linear_16bit(x[-1], stored, bias, outputs)):
                raise Mismatch("linear_16bit gives a token another result when it comes alone")


def _panels(matrix: Any) -> Any:
    padded = functional.pad(matrix, (0, -matrix.shape[1] % PANEL))
    return torch.stack(padded.split(PANEL, dim=1))


def _in_bytes(x: Any) -> Any:
    """Like `x`, but each block of 32 is bytes times one scale, so rounding changes nothing."""
    blocks = (x.double() * 60).round().clamp(-127, 127).unflatten(1, (-1, 32))
    blocks[..., 5], blocks[0, 0], blocks[-1, -1] = -127, 127, 0  # the largest sum, and no scale
    return (blocks * 2.0 ** torch.randint(-9, -3, (*blocks.shape[:2], 1))).flatten(1).to(x.dtype)


def four_bit(dtype: Any) -> None:
    for tokens, least, outputs in _shapes() if dtype in ROUNDED_ONCE else ():
        for group in (8 + 16 * (tokens % 2), 32, 128):
            groups = -(-least // group)
            x, bias = _inputs(tokens, groups * group, outputs, dtype)
            values = torch.randint(16, (groups * group, outputs))
            values[:32, 0] = 15
            zeros = torch.randint(16, (groups, outputs)).to(dtype)
            scales = (torch.rand(groups, outputs) / 4 + 0.01).to(dtype)
            words = (values.unflatten(0, (-1, 8)) << torch.arange(0, 32, 4)[:, None]).sum(1).int()
            stored = {"weight": _panels(words), "scales": _panels(scales), "zeros": _panels(zeros)}
            multiply = partial(call, "linear_4bit", **stored, bias=bias, outputs=outputs)
            weight = (values.view(groups, group, -1) - zeros[:, None].double()) * scales[:, None]
            weight = weight.flatten(0, 1)
            _compare("linear_4bit", multiply(x=x, rounds_inputs=False), x, weight, bias)
            if group % 32 == 0:
                _rounded(partial(multiply, rounds_inputs=True), x, weight, bias)


def _rounded(multiply: Callable[..., Any], x: Any, weight: Any, bias: Any) -> None:
    whole = _in_bytes(x)
    _compare("linear_4bit with bytes", multiply(x=whole), whole, weight, bias)
    got = multiply(x=x)
    if got.numel() > 999:
        wanted = x.double() @ weight.double() + (0 if bias is None else bias.double())
        if not (got - wanted).norm() < 0.008 * wanted.norm():  # rounding gives about 0.0055
            raise Mismatch("linear_4bit does not round its inputs to the nearest byte")
    if not torch.equal(got[-1], multiply(x=x[-1])):
        raise Mismatch("linear_4bit gives a token another result when it comes alone")
    whole[0, 1] = math.nan
    if not multiply(x=whole)[0].isnan().all():
        raise Mismatch("linear_4bit hides a NaN among its inputs")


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


TUNED = {
    each.__name__.replace("_", "-"): each for each in (exp, rounding, experts, products, four_bit)
}
