"""Call a kernel, and hold its answer against a reference in float64."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from forge_report import Mismatch

# Error allowed against a float64 reference, as a share of the value plus the tensor's typical size.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 4e-2}
# Our products sum in float32 and round once, so they may be off by little more than that rounding.
ROUNDED_ONCE = {torch.float32: 1e-4, torch.float16: 6e-4, torch.bfloat16: 4e-3}


def call(name: str, **values: Any) -> Any:
    """Call an operator with those of `values` that its schema names; releases differ in them."""
    operator = getattr(torch.ops._C, name).default
    names = [argument.name for argument in operator._schema.arguments]
    return operator(**{name: values[name] for name in names if name in values})


def expect(what: str, got: Any, wanted: Any, tolerance: dict[Any, float] = TOLERANCE) -> None:
    error = (got.double() - wanted).abs() / (wanted.abs() + wanted.square().mean().sqrt())
    worst = error.max().item()
    if not worst <= tolerance[got.dtype]:  # written so that NaN fails
        dtype = str(got.dtype).removeprefix("torch.")
        raise Mismatch(f"{what} in {dtype} is off by {worst:.2%} from torch")


def blank(*shape: int, dtype: Any) -> Any:
    return torch.full(shape, math.nan, dtype=dtype)


def product_shapes() -> Iterator[list[int]]:
    """Tokens, inputs and outputs. Each size of a tile comes, and each block is crossed."""
    yield from ([1, 1, 1], [2, 4099, 35], [7, 2083, 9], [197, 40, 70])
    for tokens in range(1, 14):
        yield [tokens, int(torch.randint(1, 300, ())), int(torch.randint(1, 100, ()))]


def product_inputs(tokens: int, inputs: int, outputs: int, dtype: Any) -> tuple[Any, Any]:
    """The input and a bias, if any. Each row of the input ends in NaN, which no sum may reach."""
    x = torch.nn.functional.pad(torch.randn(tokens, inputs), (0, 3), value=math.nan)
    return x.to(dtype)[:, :inputs], torch.randn(outputs).to(dtype) if tokens % 2 else None


def expect_product(what: str, got: Any, x: Any, weight: Any, bias: Any) -> None:
    wanted = x.double() @ weight.double() + (0 if bias is None else bias.double())
    expect(f"{what} of {(len(x), *weight.shape)}", got, wanted, ROUNDED_ONCE)
