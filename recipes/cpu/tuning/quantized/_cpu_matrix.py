"""A quantised weight in the layout of our kernels. Added to vLLM by vllm-forge."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_PANEL = 32
"""As in formats.h, which describes the layout."""


def _shape(x: Any, _: Any, chosen: Any, *operands: Any) -> Any:
    rows = x.shape[:-1] if chosen is None else (chosen.numel(),)
    return x.new_empty((*rows, operands[-2]))


@cache
def _register() -> None:
    torch.library.register_fake("_C::multiply_quantized", _shape)  # for torch.compile


def nibbles(packed: Any) -> Any:
    """The 4-bit numbers in the last dimension, the lowest bits first."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def _panels(rows: Any, columns_multiple: int = 1) -> Any:
    """[expert][output][column] becomes [expert][panel][column][output]."""
    rows = rows if rows.dim() == 3 else rows[None]
    lacking = (0, -rows.shape[2] % columns_multiple, 0, -rows.shape[1] % _PANEL)
    whole = torch.nn.functional.pad(rows, lacking) if any(lacking) else rows
    return whole.unflatten(1, (-1, _PANEL)).mT.contiguous()


@dataclass(frozen=True)
class Matrix:
    operands: tuple[Any, ...]
    """Those of `multiply_quantized` that describe the weight."""
    rounds_inputs: bool

    @classmethod
    def of(
        cls,
        kind: str,
        values: Any,
        scales: Any,
        group: int,
        zeros: Any = None,
        factors: Any = None,
    ) -> "Matrix":
        """All tensors have a row for each output, after a dimension for any experts.

        `kind` is int4, fp4, int8 or fp8. A row of `values` has the inputs in order, in elements of
        any size. Unsigned integers count from their middle, and so do the `zeros` of each group.
        `group` is the number of inputs with one scale, or -1 for all.
        """
        _register()
        if values.dtype == torch.int8:
            values = values.view(torch.uint8) ^ 0x80
        outputs, bits = values.shape[-2], int(kind[-1])
        inputs = values.shape[-1] * values.element_size() * 8 // bits
        if kind == "fp8":
            weight = _panels(values.view(torch.uint8), 32).view(torch.int32)
        else:
            if values.element_size() == 1:
                lacking = -values.shape[-1] % 4
                values = torch.nn.functional.pad(values, (0, lacking)) if lacking else values
                values = values.contiguous().view(torch.int32)
            weight = _panels(values, bits)
        if zeros is not None:
            zeros = (zeros.to(torch.int16) - 2 ** (bits - 1)).to(torch.int8)
            zeros = _panels(zeros) if zeros.any() else None
        if factors is not None:
            factors = factors.float().expand(values.shape[:-1]).contiguous()
        group = group if group > 0 else inputs
        rounds = bool(int(os.environ.get("VLLM_CPU_INT4_W4A8", "1")))  # vLLM's own switch
        return cls((weight, _panels(scales), zeros, factors, kind, group, outputs), rounds)

    @classmethod
    def of_fp8(cls, values: Any, scales: Any, block: Any = None) -> "Matrix":
        """`block` is the outputs and inputs with one scale. Or equal parts of the rows have one."""
        start, outputs = values.shape[:-2], values.shape[-2]
        scales = scales.float() if block else scales.float().reshape(*start, -1, 1)
        rows, group = block or (outputs // scales.shape[-2], -1)
        return cls.of("fp8", values, scales.repeat_interleave(rows, -2)[..., :outputs, :], group)

    @classmethod
    def of_mxfp4(cls, values: Any, exponents: Any) -> "Matrix":
        scales = exponents.view(torch.float8_e8m0fnu).to(torch.bfloat16)
        return cls.of("fp4", values.view(torch.uint8), scales, 32)

    @classmethod
    def of_nvfp4(cls, values: Any, scales: Any, factors: Any) -> "Matrix":
        return cls.of("fp4", values.view(torch.uint8), scales.to(torch.bfloat16), 16, None, factors)

    @classmethod
    def quantize(cls, weight: Any, bits: int) -> "Matrix":
        parts = torch.ops._C.quantize_groups(weight.flatten(0, -2), bits)
        values, scales = (part.unflatten(0, weight.shape[:-1]) for part in parts)
        return cls.of(f"int{bits}", values, scales, 32)

    def multiply(self, x: Any, bias: Any = None, chosen: Any = None) -> Any:
        """`chosen` has the experts of each row of `x`. The result then has a row for each."""
        multiply = torch.ops._C.multiply_quantized.default
        return multiply(x, bias, chosen, *self.operands, self.rounds_inputs)


def release(layer: Any, *names: str) -> None:
    """Free the checkpoint's form of a weight. Another layer that shares it keeps it."""
    for name in names:
        if (old := getattr(layer, name, None)) is not None:
            setattr(layer, name, torch.nn.Parameter(old.new_empty(0), requires_grad=False))
