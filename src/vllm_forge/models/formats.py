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
_TRIED = {
    "awq": {"version": "gemm", "zero_point": True},
    "gptq": {"sym": True, "desc_act": False, "checkpoint_format": "gptq", "actorder": None},
}
"""The settings with which the table's checks run each format."""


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
    is_announced: bool = True
    """Whether vLLM finds it by itself."""

    def estimate(self, layout: Layout) -> Weights:
        packed = sum(layout.matrices.get(part, 0) for part in self.parts)
        return Weights(max(0, layout.parameters - packed), int(packed * self.bits / 8))


def _compressed_tensors(group: Section) -> str:
    weights = group.part("weights") or group
    bits = weights.number("num_bits", default=8)
    if weights.word("type") == "float" and bits == 8:
        return "fp8-blocks" if weights.word("strategy") == "block" else "fp8"
    if weights.word("type") == "float":
        return "nvfp4" if weights.number("group_size", default=16) == 16 else "fp4"
    if inputs := group.part("input_activations"):
        return f"w{bits}a{inputs.number('num_bits', default=8)}"
    return "gptq" if bits == 4 else f"w{bits}a16"  # GPTQ's kernels take any 4-bit integers


def _stated(stated: Section, method: str) -> Format:
    listed = stated.part("config_groups") or Section({})
    groups = [group for key in listed.values if (group := listed.part(key))] or [stated]
    weights, algorithm = groups[0].part("weights") or stated, stated.word("quant_algo")
    four = stated.values.get("load_in_4bit") or "4" in method + algorithm
    bits = weights.number("bits", "num_bits", "w_bit", default=4 if four else 8)
    name, untried = method, []
    if method == "mxfp4":
        return Format(method, 4.25, ("experts",), method=method)
    if method == "compressed-tensors":
        name, *others = dict.fromkeys(map(_compressed_tensors, groups))
        untried += [f"{other} in some layers" for other in others]
        untried += ["sparsity"] * bool((stated.part("sparsity_config") or Section({})).values)
    elif method == "fp8":
        name = "fp8-blocks" if stated.values.get("weight_block_size") else "fp8-tensors"
    elif "fp4" in algorithm:
        name = "nvfp4"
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
    scales = 0.5 if name == "nvfp4" else 20 / (size or 128) if bits < 8 else 0
    found_format = Format(
        name, bits + scales, group=size, method=method, untried=", ".join(untried)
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
