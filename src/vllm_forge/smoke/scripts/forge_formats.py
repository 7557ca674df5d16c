"""Store a model's weights as a quantised checkpoint does.

The model keeps the rounded weights, so transformers computes what the checkpoint means.
"""

import copy
import json
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Stored = tuple[dict[str, Any], Any]
"""The tensors that replace a weight, by the end of their names, and the weight that they mean."""

_GROUP = 128
_FP8_MAX = 448
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _packed(nibbles: Any, order: tuple[int, ...] = tuple(range(8))) -> Any:
    """Eight values of the last dimension in each int32, the first in the lowest bits."""
    eights = nibbles.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def _four_bits(weight: Any, *, symmetric: bool, group: int = _GROUP) -> tuple[Any, Any, Any, Any]:
    """The values, zeros and scales, with the inputs as rows, and the weight that they mean."""
    groups = weight.t().unflatten(0, (-1, group))
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / 15).bfloat16().float()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round()
    values = ((groups / scales).round() + zeros).clamp(0, 15)
    meant = ((values - zeros) * scales).flatten(0, 1).t()
    return values.flatten(0, 1), zeros[:, 0], scales[:, 0].half(), meant


def _awq(weight: Any, group: int = _GROUP) -> Stored:
    values, zeros, scales, meant = _four_bits(weight, symmetric=False, group=group)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    packed = {"qweight": _packed(values, order), "qzeros": _packed(zeros, order)}
    return packed | {"scales": scales}, meant


def _gptq(weight: Any) -> Stored:
    values, zeros, scales, meant = _four_bits(weight, symmetric=True)
    packed = {"qweight": _packed(values.t()).t(), "qzeros": _packed(zeros - 1)}
    return packed | {"scales": scales, "g_idx": torch.arange(len(values)).int() // _GROUP}, meant


def _auto_round(weight: Any) -> Stored:
    tensors, meant = _gptq(weight)
    return {end: tensor for end, tensor in tensors.items() if end != "g_idx"}, meant


def _w4a16(weight: Any) -> Stored:
    values, zeros, scales, meant = _four_bits(weight, symmetric=False)
    packed = {"weight_packed": _packed(values.t()), "weight_zero_point": _packed(zeros).t()}
    return packed | {"weight_scale": scales.t(), "weight_shape": torch.tensor(weight.shape)}, meant


def _levels(weight: Any) -> Stored:
    """Still 16 bits, but with values that lose nothing when they are quantised to 4 or 8."""
    groups = weight.unflatten(1, (-1, 32))
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scales = -largest.sign() * 2 ** (largest.abs() / 8).log2().round()
    levels = (groups / largest * -8).round().clamp(-8, 7)
    return {"weight": (meant := (levels * scales).flatten(1))}, meant


def _by_row(weight: Any, dtype: Any) -> tuple[Any, Any]:
    scale = weight.abs().amax(-1, keepdim=True) / (127 if dtype == torch.int8 else _FP8_MAX)
    values = weight / scale
    return (values.round() if dtype == torch.int8 else values).to(dtype), scale


def _by_channel(dtype: Any) -> Callable[[Any], Stored]:
    def store(weight: Any) -> Stored:
        values, scale = _by_row(weight, dtype)
        return {"weight": values, "weight_scale": scale}, values.float() * scale

    return store


def _fp8_blocks(weight: Any) -> Stored:
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % _GROUP))
    blocks = padded.unflatten(1, (-1, _GROUP)).unflatten(0, (-1, _GROUP))
    scales = blocks.abs().amax((1, 3), keepdim=True) / _FP8_MAX
    values = (blocks / scales).to(torch.float8_e4m3fn)
    stored, meant = (
        t.reshape(padded.shape)[: len(weight)] for t in (values, values.float() * scales)
    )
    return {"weight": stored, "weight_scale_inv": scales[:, 0, :, 0]}, meant


def _fp8_tensors(weight: Any) -> Stored:
    values, scale = _by_row(weight.flatten(), torch.float8_e4m3fn)
    values = values.view(weight.shape)
    return {"weight": values, "weight_scale": scale[0]}, values.float() * scale


def _fp4(blocks: Any, scales: Any) -> tuple[Any, Any]:
    """Two values in each byte, and the weight that they mean."""
    levels = torch.tensor(_FP4)
    nearest = ((blocks / scales).abs().unsqueeze(-1) - levels).abs().argmin(-1)
    codes = (nearest + 8 * (blocks < 0)).byte()
    meant = levels[nearest] * blocks.sign() * scales
    return codes[..., ::2] | codes[..., 1::2] << 4, meant.flatten(-2)


def _mxfp4(weight: Any) -> Stored:
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / max(_FP4)).log2().ceil()
    codes, meant = _fp4(blocks, 2**exponents)
    scales = (exponents[..., 0] + 127).byte()
    return {"weight_packed": codes.flatten(-2), "weight_scale": scales}, meant


def _gpt_oss(weight: Any) -> Stored:
    """The weight has the shape (experts, inputs, outputs)."""
    tensors, meant = _mxfp4(weight.mT)
    blocks = tensors["weight_packed"].unflatten(-1, (-1, 16))
    return {"blocks": blocks, "scales": tensors["weight_scale"]}, meant.mT


def _nvfp4(weight: Any, *, by_modelopt: bool) -> Stored:
    """The layers that vLLM joins get different global scales."""
    blocks = weight.unflatten(-1, (-1, 16))
    whole = weight.abs().max() / max(_FP4) / _FP8_MAX * (1 + torch.rand(()))
    scales = (blocks.abs().amax(-1) / max(_FP4) / whole).to(torch.float8_e4m3fn)
    codes, meant = _fp4(blocks, scales.float()[..., None] * whole)
    if by_modelopt:
        own = {"weight": codes.flatten(-2), "weight_scale_2": whole, "input_scale": torch.ones(())}
    else:
        own = {"weight_packed": codes.flatten(-2), "weight_global_scale": 1 / whole[None]}
    return own | {"weight_scale": scales}, meant


def _compressed_tensors(form: str, weights: Any, inputs: Any = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{form}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


def _in_8_bits(kind: str) -> dict[str, Any]:
    eight = {"num_bits": 8, "type": kind, "symmetric": True}
    inputs = eight | {"strategy": "token", "dynamic": True}
    return _compressed_tensors(kind, eight | {"strategy": "channel"}, inputs)


def _in_4_bits(form: str, kind: str, group: int, **more: Any) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": group}
    return _compressed_tensors(form, weights | more)


_ROUTERS = [f"model.layers.{number}.mlp.gate" for number in range(2)]
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _ROUTERS}
_AWQ = {"quant_method": "awq", "bits": 4, "zero_point": True, "version": "gemm"}
_FOUR = {"bits": 4, "group_size": _GROUP}
_FORMATS: dict[str, tuple[Callable[[Any], Stored], dict[str, Any]]] = {
    "w8a8": (_by_channel(torch.int8), _in_8_bits("int")),
    "fp8": (_by_channel(torch.float8_e4m3fn), _in_8_bits("float")),
    "levels": (_levels, {}),
    "awq": (_awq, _FOUR | _AWQ),
    "awq-64": (partial(_awq, group=64), _AWQ | {"group_size": 64}),
    "w4a16": (_w4a16, _in_4_bits("pack", "int", _GROUP, symmetric=False)),
    "auto-round": (
        _auto_round,
        _FOUR
        | {"quant_method": "auto-round", "sym": True, "packing_format": "auto_round:auto_gptq"},
    ),
    "mxfp4": (_mxfp4, _in_4_bits("mxfp4-pack", "float", 32, scale_dtype="torch.uint8")),
    "nvfp4": (
        partial(_nvfp4, by_modelopt=False),
        _in_4_bits("nvfp4-pack", "float", 16, strategy="tensor_group"),
    ),
    "modelopt": (
        partial(_nvfp4, by_modelopt=True),
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.mlp.gate"]},
    ),
    "gptq": (_gptq, _FOUR | {"quant_method": "gptq", "sym": True, "desc_act": False}),
    "fp8-blocks": (_fp8_blocks, _FP8 | {"weight_block_size": [_GROUP] * 2}),
    "fp8-tensors": (_fp8_tensors, _FP8),
    "gpt-oss": (
        _gpt_oss,
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                *(f"model.layers.*.{part}" for part in ("self_attn", "mlp.router")),
                *("model.embed_tokens", "lm_head"),
            ],
        },
    ),
}


def _weights(model: Any, stored: Container[str]) -> Iterator[tuple[str, Any]]:
    """By their names in the checkpoint, which may keep apart the experts that `model` stacks."""
    for key, weight in model.named_parameters():
        start, _, last = key.rpartition(".")
        if key in stored or not start.endswith(".experts"):
            yield key, weight
            continue
        parts = last.removesuffix("_proj").split("_")
        for number, expert in enumerate(weight.data):
            names = (f"{start}.{number}.{part}_proj.weight" for part in parts)
            yield from zip(names, expert.chunk(len(parts)), strict=True)


def quantise(model: Any, folder: Path, name: str) -> None:
    """Rewrite the checkpoint of `model` in `folder`."""
    store, described = _FORMATS[name]
    tensors = load_file(folder / "model.safetensors")
    for key, weight in _weights(model, tensors):
        if key.endswith("_proj" if name == "gpt-oss" else ("_proj.weight", "_mqa.weight")):
            stored, meant = store(weight.data)
            weight.data.copy_(meant)
            del tensors[key]
            start = f"{key}_" if name == "gpt-oss" else key.removesuffix("weight")
            tensors |= {start + end: tensor.contiguous() for end, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"quantization_config": described} if described else {}
    (folder / "config.json").write_text(json.dumps(config))


def add_lora(model: Any, folder: Path) -> None:
    """Write a random adapter to `folder`, and merge it into `model`."""
    rank, targets, tensors = 8, ["q_proj", "v_proj", "up_proj", "down_proj"], {}
    for name, layer in model.named_modules():
        if name.endswith(tuple(targets)):
            down = (torch.randn(rank, layer.in_features) / 16).bfloat16().float()
            up = (torch.randn(layer.out_features, rank) / 8).bfloat16().float()
            layer.weight.data += 2 * up @ down
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def add_draft(model: Any, folder: Path) -> Path:
    """Write a copy of `model` that differs enough to guess some of its tokens wrongly."""
    draft = copy.deepcopy(model)
    head = draft.get_output_embeddings().weight.data
    head += torch.randn_like(head) * head.std() / 4
    draft.save_pretrained(folder)
    return folder
