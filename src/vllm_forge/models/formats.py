"""How a checkpoint is quantised, by the names of build_matrix/checks/abilities.toml."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_forge.models.config import Section
from vllm_forge.models.model import Layout, Weights

MODELSLIM = "quant_model_description.json"
"""Huawei's quantiser describes its work in this file, and may leave config.json as it was."""
_ATTENTION = ("self_attn", "self_attn.*", "self_attn*")


@dataclass(frozen=True)
class Format:
    name: str
    bits: float
    """For each quantised parameter, with its share of the scales."""
    parts: tuple[str, ...] = ("attention", "feed_forward", "experts")
    group: int = 0
    """How many inputs have the same scale; 0 if all do."""

    def estimate(self, layout: Layout) -> Weights:
        packed = sum(layout.matrices.get(part, 0) for part in self.parts)
        return Weights(max(0, layout.parameters - packed), int(packed * self.bits / 8))


def _compressed_tensors(group: Section, weights: Section, bits: int) -> str:
    if weights.word("type") == "float":
        return "fp8-blocks" if weights.word("strategy") == "block" else {8: "fp8"}.get(bits, "fp4")
    if group.part("input_activations"):
        return f"w{bits}a8"
    return "gptq" if bits == 4 else f"w{bits}a16"  # GPTQ's kernels take any 4-bit integers


def of(config: Section, modelslim: Section | None = None) -> Format | None:
    if modelslim is not None:
        return Format("modelslim", 4.25 if "w4" in modelslim.word("model_quant_type") else 8)
    if config.word("quantize").startswith(("w8", "w4")):
        return Format("modelslim", int(config.word("quantize")[1]))
    names = ("quantization_config", "compression_config")
    if not ((stated := config.part(*names) or config.text.part(*names)) and stated.values):
        return None
    groups = stated.part("config_groups") or Section({})
    group = groups.part(*groups.values) or stated
    weights, name = group.part("weights") or stated, stated.word("quant_method")
    four = stated.values.get("load_in_4bit") or "4" in name + stated.word("quant_algo")
    bits = weights.number("bits", "num_bits", "w_bit", default=4 if four else 8)
    if name == "mxfp4":
        return Format(name, 4.25, ("experts",))
    if name == "compressed-tensors":
        name = _compressed_tensors(group, weights, bits)
    elif name == "fp8":
        name = "fp8-blocks" if stated.values.get("weight_block_size") else "fp8-tensors"
    elif not name:
        name = "mlx" if config.part("quantization") else "an unnamed format"
    name = next((known for known in ("awq", "gptq") if known in name), name)
    scales = 20 / weights.number("group_size", default=128) if bits < 8 else 0
    kept = stated.words("modules_to_not_convert", "ignore", "ignored_layers")
    size = weights.number("group_size", "q_group_size", default=0)
    if any(pattern.endswith(_ATTENTION) for pattern in kept):
        return Format(name, bits + scales, ("feed_forward", "experts"), size)
    return Format(name, bits + scales, group=size)
