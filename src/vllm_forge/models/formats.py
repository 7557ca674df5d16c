"""How a checkpoint is quantised, by the names of build_matrix/checks/abilities.toml."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from vllm_forge.models.config import Section
from vllm_forge.models.model import Layout, Weights

_MODELSLIM, _MODELOPT = "quant_model_description.json", "hf_quant_config.json"
_ONLY_ON_REQUEST = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""vLLM reads these files only if its --quantization names their format."""
FILES = (_MODELSLIM, _MODELOPT, *_ONLY_ON_REQUEST)
"""In these, a quantiser may describe its work, and leave config.json as it was."""
_ATTENTION = ("self_attn", "self_attn.*", "self_attn*")
_PACKED = re.compile(r"\.(qweight|weight_packed|weight_scale\w*)$")
_TRIED: dict[str, dict[str, object]] = {
    "awq": {"version": "gemm", "zero_point": True},
    "auto-round": {"data_type": "int"},
    "gptq": {"sym": True, "desc_act": False, "checkpoint_format": "gptq", "actorder": None},
}
"""The settings with which the table's checks run each format."""
_NVFP4 = ("nvfp4", "w4a16_nvfp4")
"""ModelOpt's other algorithms with this in their names store more than the weights."""


@dataclass(frozen=True)
class Format:
    name: str
    bits: float
    """For each quantised parameter, with its share of the scales."""
    parts: tuple[str, ...] = ("attention", "feed_forward", "experts")
    group: int = 0
    """How many inputs have the same scale; 0 if all do."""
    method: str = ""
    """vLLM's name for it."""
    untried: str = ""
    """What sets it apart from the checkpoints that prove its row of the table."""
    only_tuned: str = ""
    """What sets it apart from the checkpoints that prove its row for vLLM's own kernels."""
    is_announced: bool = True
    """Whether vLLM finds it by itself."""

    def estimate(self, layout: Layout) -> Weights:
        sizes = layout.matrices
        packed = sum(sizes.get(part, 0) for part in self.parts) or sum(sizes.values())
        return Weights(max(0, layout.parameters - packed), int(packed * self.bits / 8))


def _compressed_tensors(group: Section) -> str:
    weights = group.part("weights") or group
    bits = weights.number("num_bits", default=8)
    if weights.word("type") == "float" and bits == 8:
        return "fp8-blocks" if weights.word("strategy") == "block" else "fp8"
    if weights.word("type") == "float":
        return {16: "nvfp4", 32: "mxfp4"}.get(weights.number("group_size", default=16), "fp4")
    if inputs := group.part("input_activations"):
        return f"w{bits}a{inputs.number('num_bits', default=8)}"
    return "gptq" if bits == 4 else f"w{bits}a16"  # GPTQ's kernels take any 4-bit integers


def _stated(stated: Section, method: str) -> Format:
    listed = stated.part("config_groups") or Section({})
    groups = [group for key in listed.values if (group := listed.part(key))] or [stated]
    weights, algorithm = groups[0].part("weights") or stated, stated.word("quant_algo")
    four = stated.values.get("load_in_4bit") or "4" in method + algorithm
    bits = weights.number("bits", "num_bits", "w_bit", default=4 if four else 8)
    name, untried, only_tuned = method, [], ""
    if method == "mxfp4":
        return Format(method, 4.25, ("experts",), method=method)
    if method == "compressed-tensors":
        name, *others = dict.fromkeys(map(_compressed_tensors, groups))
        untried += [f"{other} in some layers" for other in others]
        untried += ["sparsity"] * bool((stated.part("sparsity_config") or Section({})).values)
        only_tuned = "the layout of compressed-tensors" * (name == "mxfp4")
    elif method == "fp8" and stated.values.get("weight_block_size"):
        name = "fp8-blocks"
    elif method == "fp8":
        only_tuned = "a scale for each tensor"
    elif "fp4" in algorithm:
        name = "nvfp4"
        untried += [algorithm] * (algorithm not in _NVFP4)
    if name in _TRIED:
        found = {key: weights.values.get(key, usual) for key, usual in _TRIED[name].items()}
        odd = (
            key
            for key, usual in _TRIED[name].items()
            if str(found[key]).lower() != str(usual).lower()
        )
        untried += [f"{key} = {found[key]}" for key in odd] + [f"{bits} bits"] * (bits != 4)
        untried += ["settings for single layers"] * bool(stated.values.get("dynamic"))
    size = weights.number("group_size", "q_group_size", default=0)
    scales = {"nvfp4": 0.5, "mxfp4": 0.25}.get(name, 20 / (size or 128) if bits < 8 else 0)
    found_format = Format(
        name,
        bits + scales,
        group=size,
        method=method,
        untried=", ".join(untried),
        only_tuned=only_tuned,
    )
    kept = stated.words("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
    if any(pattern.endswith(_ATTENTION) and not re.search(r"\d", pattern) for pattern in kept):
        return replace(found_format, parts=("feed_forward", "experts"))
    return found_format


def of(
    config: Section, files: Mapping[str, Section] | None = None, tensors: Iterable[str] = ()
) -> Format | None:
    """`files` are those of FILES that the model has. `tensors` is read only as a last resort."""
    files, names = files or {}, ("quantization_config", "compression_config")
    if slim := files.get(_MODELSLIM):
        return Format("modelslim", 4.25 if "w4" in slim.word("model_quant_type") else 8)
    if config.word("quantize").startswith(("w8", "w4")):
        return Format("modelslim", int(config.word("quantize")[1]))
    if (stated := config.part(*names) or config.text.part(*names)) and stated.values:
        unnamed = "mlx" if config.part("quantization") else "an unnamed format"
        return _stated(stated, stated.word("quant_method") or unnamed)
    if stated := files.get(_MODELOPT):
        return _stated(stated.part("quantization") or stated, "modelopt")
    for file, method in _ONLY_ON_REQUEST.items():
        if stated := files.get(file):
            return replace(_stated(stated, method), is_announced=False)
    if any(map(_PACKED.search, tensors)):
        return Format("an unnamed format", 8, is_announced=False)
    return None
