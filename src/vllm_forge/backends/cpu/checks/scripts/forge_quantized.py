"""Our kernel for quantised weights against float64, on seeded shapes that fit no tile."""

import importlib.util
import math
import runpy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from forge_compare import ROUNDED_ONCE, expect, expect_product, product_inputs, product_shapes
from forge_report import Mismatch
from torch.nn import functional

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_GROUPS = {"int4": (24, 32, 128, -1), "fp4": (16, 32), "int8": (32, -1), "fp8": (128, -1)}


@cache
def _matrix() -> Any:
    """The wheel's own class, without the import of vLLM, which would load its choice of kernels."""
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    return runpy.run_path(str(Path(spec.origin).with_name("_cpu_matrix.py")))["Matrix"]


def _codes(kind: str, *shape: int) -> tuple[Any, Any]:
    """Packed, and what they mean. The first output has the largest, which would overflow first."""
    codes = torch.randint(2 ** int(kind[-1]), shape, dtype=torch.uint8)
    codes[..., 0, :] = {"int4": 0, "fp4": 7, "int8": 255, "fp8": 126}[kind]
    if kind == "fp8":
        codes[codes & 127 == 127] = 1  # not NaN
        return codes, codes.view(torch.float8_e4m3fn).double()
    if kind == "int8":
        return codes, codes.double() - 128
    meant = codes.double() - 8 if kind == "int4" else torch.cat([_FP4, -_FP4])[codes.long()]
    even = functional.pad(codes, (0, shape[-1] % 2))
    return even[..., ::2] | even[..., 1::2] << 4, meant.double()


def _weights(kind: str, group: int, dtype: Any, *shape: int) -> tuple[Any, Any]:
    """A matrix, and the weight that it means."""
    (values, meant), (*rows, inputs) = _codes(kind, *shape), shape
    of_input = torch.arange(inputs) // (group if group > 0 else inputs)
    scales = ((torch.rand(*rows, int(of_input[-1]) + 1) + 0.1) / meant.abs().max().clamp(min=1)).to(
        dtype
    )
    zeros = factors = None
    if kind.startswith("int") and inputs % 3:
        zeros = torch.randint(2 ** int(kind[-1]), scales.shape)
        meant = meant - (zeros - 2 ** (int(kind[-1]) - 1))[..., of_input]
    meant = meant * scales[..., of_input]
    if kind == "fp4":
        factors = torch.rand(*rows) + 0.5
        meant = meant * factors[..., None]
    return _matrix().of(kind, values, scales, group, zeros, factors), meant


def _whole(x: Any) -> Any:
    """Like `x`, but each block is whole numbers times one scale, so rounding changes nothing."""
    signs = functional.pad(x.sign().abs() * torch.randint(-1, 2, x.shape), (0, -x.shape[1] % 32))
    blocks = signs.unflatten(1, (-1, 32))
    blocks[0, 0], blocks[-1, 1:2] = 1, 0  # the largest sum, and no scale
    scaled = blocks * 2.0 ** torch.randint(-3, 3, (*blocks.shape[:2], 1))
    return scaled.flatten(1)[:, : x.shape[1]].to(x.dtype)


def _dense(what: str, matrix: Any, weight: Any, x: Any, bias: Any) -> None:
    exact, rounded = (replace(matrix, rounds_inputs=rounds) for rounds in (False, True))
    expect_product(what, exact.multiply(x, bias), x, weight.t(), bias)
    whole, got = _whole(x), rounded.multiply(x, bias)
    expect_product(
        f"{what} with whole inputs", rounded.multiply(whole, bias), whole, weight.t(), bias
    )
    wanted = x.double() @ weight.t() + (0 if bias is None else bias.double())
    if got.numel() > 999 and not (got - wanted).norm() < 0.009 * wanted.norm():  # 0.005 to 0.007
        raise Mismatch(f"{what} does not round its inputs to the nearest integer")
    whole[0, 0] = math.nan
    for each in (exact, rounded):
        if not torch.equal(each.multiply(x, bias)[-1], each.multiply(x[-1], bias)):
            raise Mismatch(f"{what} gives a token another result when it comes alone")
        if not each.multiply(whole)[0].isnan().all():
            raise Mismatch(f"{what} hides a NaN among its inputs")


def _experts(kind: str, dtype: Any) -> None:
    matrix, weight = _weights(kind, _GROUPS[kind][1], dtype, 3, 45, 100)
    bias = torch.randn(3, 45).to(dtype)
    for tokens in (1, 5, 300):
        x, chosen = _whole(torch.randn(tokens, 100).to(dtype)), torch.randint(3, (tokens, 3))
        chosen[-1, -1] = -1  # an expert of another worker
        wanted = torch.einsum("ti,tcoi->tco", x.double(), weight[chosen]) + bias[chosen]
        wanted[-1, -1] = 0
        got = matrix.multiply(x, bias, chosen)
        expect(f"{kind} experts for {tokens} tokens", got, wanted.flatten(0, 1), ROUNDED_ONCE)


def check(kinds: Sequence[str], dtype: Any) -> None:
    for kind in kinds:
        for number, (tokens, inputs, outputs) in enumerate(product_shapes()):
            for group in _GROUPS[kind][number % 2 :: 2] + _GROUPS[kind][1:2] * (number % 2 == 0):
                matrix, weight = _weights(kind, group, dtype, outputs, inputs)
                x, bias = product_inputs(tokens, inputs, outputs, dtype)
                _dense(f"{kind} in groups of {group}", matrix, weight, x, bias)
        _experts(kind, dtype)


def quantize(dtype: Any) -> None:
    weight = (torch.randn(70, 333) * torch.rand(70, 1)).to(dtype)
    weight[1], weight[2, 40] = 0, math.nan
    # Rounding to the nearest of levels that just reach the largest weight gives 0.086 in 4 bits.
    for bits, most in ((8, 0.006), (4, 0.084)):
        got = _matrix().quantize(weight, bits).multiply(torch.eye(333)).t()
        if got[1].any() or not got[2].isnan().any():
            raise Mismatch(f"quantising to {bits} bits changes a zero, or hides a NaN")
        if not (error := (got - weight)[3:].norm() / weight[3:].float().norm()) < most:
            raise Mismatch(f"quantising to {bits} bits changes the weights by {error:.2%}")
