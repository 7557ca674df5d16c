"""Call a kernel, and hold its answer against a reference in float64."""

import math
from typing import Any

import torch
from forge_report import Mismatch

# Error allowed against a float64 reference, as a share of the value plus the tensor's typical size.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 4e-2}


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
