"""Dense layers in FP8, MXFP4 and NVFP4. Added to vLLM by vllm-forge.

vLLM takes the first kernel on its list that can run a layer. These come after its own CPU kernels.
"""

from collections.abc import Mapping
from typing import Any

import torch
from vllm import _cpu_variant
from vllm._cpu_matrix import Matrix, release
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.platforms import PlatformEnum, current_platform


class _Kernel(LinearKernel):  # type: ignore[misc]
    def __init__(self, config: Any, *_: Any, **__: Any) -> None:
        self.config = config

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def executed_activation_key(cls, asked: Any) -> None:
        """The inputs keep more bits than the checkpoint asks for."""

    def matrix(self, layer: Any) -> Matrix:
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.cpu_matrix = self.matrix(layer)
        release(layer, "weight", "weight_scale", "weight_scale_inv")

    def apply_weights(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return layer.cpu_matrix.multiply(x, bias)


class Fp8Kernel(_Kernel):
    def matrix(self, layer: Any) -> Matrix:
        block = self.config.weight_quant_key.scale.group_shape
        if min(block) < 1:  # a scale for each output, or for all; vLLM has turned these weights
            return Matrix.of_fp8(layer.weight.data.t(), layer.weight_scale.data)
        scales = getattr(layer, "weight_scale_inv", None)
        scales = layer.weight_scale if scales is None else scales
        return Matrix.of_fp8(layer.weight.data, scales.data, block)


class Mxfp4Kernel(_Kernel, MxFp4LinearKernel):  # type: ignore[misc]
    def matrix(self, layer: Any) -> Matrix:
        return Matrix.of_mxfp4(layer.weight.data, layer.weight_scale.data)


class Nvfp4Kernel(_Kernel, NvFp4LinearKernel):  # type: ignore[misc]
    def matrix(self, layer: Any) -> Matrix:
        factors = layer.weight_global_scale.data
        # vLLM keeps one of them for the layers that it joins, which is wrong if they differ.
        if len(own := getattr(layer, "cpu_global_scales", factors).flatten()) > 1:
            factors = own.repeat_interleave(torch.tensor(layer.logical_widths))
        return Matrix.of_nvfp4(layer.weight.data, layer.weight_scale.data, factors)


def is_used() -> bool:
    return "formats" in _cpu_variant.TUNING and bool(current_platform.is_cpu())


def add_kernels(lists: Mapping[str, dict[Any, list[Any]]]) -> None:
    """Again whenever a plugin has added one of its own, which then comes first."""
    if not is_used():
        return
    ours = {"FP8": Fp8Kernel, "FP8_BLOCK": Fp8Kernel, "WFP8A16": Fp8Kernel}
    for name, kernel in (ours | {"MXFP4": Mxfp4Kernel, "NVFP4": Nvfp4Kernel}).items():
        listed = lists[f"_POSSIBLE_{name}_KERNELS"].setdefault(PlatformEnum.CPU, [])
        listed[:] = [each for each in listed if each is not kernel]
        # These give each product to torch, which has only slow code for it on a CPU.
        slow = (at for at, each in enumerate(listed) if each.__module__.endswith("fp8.pytorch"))
        listed.insert(next(slow, len(listed)), kernel)
