"""Quantised experts for which vLLM has no kernel on this CPU. Added to vLLM by vllm-forge.

vLLM's own method still makes the parameters and loads them. A reader turns them into a Matrix.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm import _cpu_variant
from vllm._cpu_experts import ACTIVATIONS, Experts
from vllm._cpu_matrix import Matrix, nibbles, release

Reader = Callable[[Any, Any, Callable[..., Any]], Matrix]
"""It takes the method, the layer, and a function that gives a tensor by the end of its name."""


def _gptq(method: Any, _: Any, part: Callable[..., Any]) -> Matrix:
    config = method.quant_config
    if config.desc_act or not config.is_sym:
        raise NotImplementedError("On this CPU, GPTQ experts must be symmetric, without desc_act.")
    kind = f"int{config.weight_bits}"
    return Matrix.of(kind, part("qweight").mT, part("scales").mT, config.group_size)


def _from_awq(words: Any) -> Any:
    """AWQ packs eight outputs into a word, the even ones first."""
    return nibbles(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def _awq(method: Any, _: Any, part: Callable[..., Any]) -> Matrix:
    config, rows = method.quant_config, map(_from_awq, part("qweight"))  # one expert at a time
    values = torch.stack([(each[::2] | each[1::2] << 4).t() for each in rows])
    zeros = _from_awq(part("qzeros")).mT if config.zero_point else None
    return Matrix.of("int4", values, part("scales").mT, config.group_size, zeros)


def _integers(bits: int, values: Any, scales: Any, group: int, zeros: Any) -> Matrix:
    if bits not in (4, 8):
        raise NotImplementedError(f"On this CPU, experts cannot have {bits} bits.")
    if zeros is not None:  # they are packed along the outputs
        zeros = (nibbles(zeros.mT) if bits == 4 else zeros.mT.contiguous().view(torch.uint8)).mT
    return Matrix.of(f"int{bits}", values, scales, group, zeros)


def _odd_sizes(method: Any, layer: Any, part: Callable[..., Any]) -> Matrix:
    config = method.quant_config
    zeros = part("qzeros") if config.has_zp else None
    return _integers(config.weight_bits, part("qweight"), part("scales"), layer.group_size, zeros)


def _compressed(method: Any, _: Any, part: Callable[..., Any]) -> Matrix:
    tensors = (part("weight_packed"), part("weight_scale"))
    return _integers(method.num_bits, *tensors, method.group_size, part("weight_zero_point"))


def _w8a8(_: Any, __: Any, part: Callable[..., Any]) -> Matrix:
    return Matrix.of("int8", part("weight"), part("weight_scale"), -1)


def _fp8(method: Any, layer: Any, part: Callable[..., Any]) -> Matrix:
    block = getattr(method, "scale_block_size", None) or getattr(layer, "weight_block_size", None)
    return Matrix.of_fp8(part("weight"), part("weight_scale_inv", "weight_scale"), block)


def _mxfp4(_: Any, __: Any, part: Callable[..., Any]) -> Matrix:
    return Matrix.of_mxfp4(part("weight", "weight_packed"), part("weight_scale"))


def _nvfp4(_: Any, __: Any, part: Callable[..., Any]) -> Matrix:
    values, divisors = part("weight", "weight_packed"), part("weight_global_scale")
    factors = (part("weight_scale_2") if divisors is None else 1 / divisors).view(len(values), -1)
    factors = factors.repeat_interleave(values.shape[1] // factors.shape[1], dim=1)
    return Matrix.of_nvfp4(values, part("weight_scale"), factors)


_READERS: dict[str, Reader] = {
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _odd_sizes,
    "CompressedTensorsWNA16MoEMethod": _compressed,
    "CompressedTensorsW8A8Int8MoEMethod": _w8a8,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _fp8,
    "GptOssMxfp4MoEMethod": _mxfp4,
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _nvfp4,
    "ModelOptNvFp4FusedMoE": _nvfp4,
}


class _Stored(Experts):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        def matrix(start: str) -> Matrix:
            def part(*ends: str) -> Any:
                found = (getattr(layer, start + end, None) for end in ends)
                return next((each.data for each in found if each is not None), None)

            made = _READERS[type(self).__name__](self, layer, part)
            names = [name for name, _ in layer.named_parameters(recurse=False)]
            release(layer, *(n for n in names if n.startswith(start) and n != f"{start}bias"))
            return made

        layer.cpu_matrices = (matrix("w13_"), matrix("w2_"))


def _with_our_kernels(method: Any) -> Any:
    """Its class keeps its name, since vLLM's loader goes by that."""
    ours: Any = object.__new__(type(type(method).__name__, (_Stored, type(method)), {}))
    vars(ours).update(vars(method))
    return ours


def _is_readable(method: Any, layer: Any) -> bool:
    # A subclass from a plugin may store its weights in another way.
    is_vllms = type(method).__module__.startswith("vllm.model_executor.layers.quantization.")
    name, activation = type(method).__name__, layer.activation.value
    is_gpt_oss = (name, activation) == ("GptOssMxfp4MoEMethod", "swigluoai")
    return is_vllms and name in _READERS and (activation in ACTIVATIONS or is_gpt_oss)


def resolve(ask_vllm: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    from vllm.model_executor.layers.quantization.online import requantization

    if "formats" not in _cpu_variant.TUNING or layer.moe_config.moe_backend != "auto":
        return ask_vllm(config, layer, prefix)
    own = refusal = None
    try:
        own = ask_vllm(config, layer, prefix)
    except NotImplementedError as error:
        refusal = error
    else:
        kernel = getattr(own, "experts_cls", None)
        is_for_amx = kernel and kernel.__name__.startswith("CPUExperts")
        if not _is_readable(own, layer) or (
            kernel and (not is_for_amx or layer.params_dtype == torch.bfloat16)
        ):
            return own
    with requantization.skip_checkpoint_backend_selection():
        method = ask_vllm(config, layer, prefix)
    if refusal and not _is_readable(method, layer):
        raise refusal
    return _with_our_kernels(method)
