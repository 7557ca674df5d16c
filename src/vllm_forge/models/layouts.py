"""The sizes of a few common architectures from config.json alone, for when no vLLM is installed.

The tests compare each with what transformers builds. Any other is refused, not guessed.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from vllm_forge.models.config import Section, UnknownShape
from vllm_forge.models.model import Layout

_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
KNOWN: dict[str, dict[str, Any]] = {
    "deepseek_v2": {},
    "deepseek_v3": {},
    "gemma2": _GEMMA | {"vocab_size": 256000, "max_position_embeddings": 8192},
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072},
    "gpt2": _TIED | {"n_positions": 1024},
    "gpt_oss": {"head_dim": 64},
    "granite": {},
    "llama": {},
    "mistral": {},
    "mixtral": {},
    "nemotron_h": {"head_dim": 128},
    "phi3": {},
    "qwen2": {},
    "qwen2_moe": {},
    "qwen3": {"head_dim": 128},
    "qwen3_5_text": {"head_dim": 256},
    "qwen3_moe": {},
}
"""Each model type, with the defaults that published configs rely on."""
_WITH_VISION = ("gemma3", "qwen3_5")
_TWO_MATRICES = ("gpt2", "nemotron_h")
"""The feed-forward blocks of the others have three."""
_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_SCALED_CONTEXT = ("dynamic", "linear")
"""The other kinds of RoPE scaling are already in max_position_embeddings."""


def _attention(text: Section, hidden: int, heads: int, kv_heads: int) -> tuple[int, int]:
    """One layer's parameters, and the values that it keeps of a token."""
    if rank := text.number("kv_lora_rank", default=0):  # latent attention
        rope, plain = text.number("qk_rope_head_dim"), text.number("qk_nope_head_dim")
        value, query = text.number("v_head_dim"), heads * (rope + plain)
        query_rank = text.number("q_lora_rank", default=0)
        size = (hidden + query) * query_rank if query_rank else hidden * query
        size += hidden * (rank + rope) + heads * (rank * (plain + value) + value * hidden)
        return size, rank + rope
    width = text.number("head_dim", default=hidden // heads or 1)
    gate = heads if text.word("model_type") == "qwen3_5_text" else 0
    return hidden * width * (2 * heads + 2 * kv_heads + gate), 2 * kv_heads * width


def _recurrent(text: Section, hidden: int) -> tuple[int, int]:
    """The parameters of one layer that keeps a state, and the values of that state."""
    if text.word("model_type") == "nemotron_h":
        values, depth = (
            text.number("mamba_num_heads") * text.number("mamba_head_dim"),
            "ssm_state_size",
        )
        keys = text.number("n_groups") * text.number(depth)
    else:
        values = text.number("linear_num_value_heads") * text.number("linear_value_head_dim")
        depth = "linear_key_head_dim"
        keys = text.number("linear_num_key_heads") * text.number(depth)
    return hidden * (2 * keys + 3 * values), values * text.number(depth)


def _layers(text: Section) -> Counter[str]:
    """How many blocks of each kind it has."""
    if text.word("model_type") == "nemotron_h":
        pattern = str(text.values.get("hybrid_override_pattern"))
        if not set(pattern) <= _PATTERN.keys():
            raise UnknownShape("its config.json has no hybrid_override_pattern that we can read")
        return Counter(_PATTERN[letter] for letter in pattern)
    count, sparse, states = text.number("num_hidden_layers", "n_layer"), 0, 0
    if text.word("model_type") == "qwen3_5_text":
        states = count - count // text.number("full_attention_interval", default=4)
        if kinds := text.words("layer_types"):
            states = min(count, kinds.count("linear_attention"))
    if _experts(text):
        sparse = count - text.number("first_k_dense_replace", default=0)
        sparse //= text.number("decoder_sparse_step", default=1)
        sparse = max(0, sparse - len(text.words("mlp_only_layers")))
    return Counter(attention=count - states, mamba=states, mlp=count - sparse, moe=sparse)


def _experts(text: Section) -> int:
    return text.number("num_local_experts", "num_experts", "n_routed_experts", default=0)


def _tower(section: Section | None) -> int:
    """Roughly, the parameters of an encoder for images."""
    if section is None:
        return 0
    hidden, layers = section.number("hidden_size"), section.number("num_hidden_layers", "depth")
    merger = 4 * hidden * (4 * hidden + section.number("out_hidden_size", default=0))
    blocks = layers * hidden * (4 * hidden + 2 * section.number("intermediate_size"))
    return blocks + (merger if "out_hidden_size" in section.values else 0)


def _max_context(text: Section) -> int:
    length = text.number("max_position_embeddings", "n_positions")
    scaling = text.part("rope_scaling", "rope_parameters") or Section({})
    factor, how = scaling.values.get("factor"), scaling.word("rope_type") or scaling.word("type")
    if how == "longrope":
        return text.number("original_max_position_embeddings", default=length)
    if how in _SCALED_CONTEXT and isinstance(factor, int | float) and 1 <= factor < 1 << 20:
        return length if text.word("model_type") == "gemma3_text" else int(length * factor)
    return length


def _known_text(config: Section) -> Section:
    outer = config.word("model_type")
    name = f"{outer}_text" if outer in _WITH_VISION else outer
    if not name:
        raise UnknownShape("its config.json has no model_type")
    if name not in KNOWN:
        raise UnknownShape(f"we have no formula for the architecture {name!r}")
    for each in config.words("architectures"):
        if not each.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            raise UnknownShape(f"we have no formula for {each!r}")
    tied = {key: value for key, value in config.values.items() if key in _TIED}
    return Section(KNOWN[name] | tied | dict(config.text.values) | {"model_type": name})


def estimate(config: Section) -> Layout:
    text = _known_text(config)
    hidden, heads = (
        text.number("hidden_size", "n_embd"),
        text.number("num_attention_heads", "n_head"),
    )
    kv_heads, layers = text.number("num_key_value_heads", default=heads), _layers(text)
    plain = text.word("model_type") in _TWO_MATRICES
    inner = text.number("intermediate_size", "n_inner", default=4 * hidden if plain else None)
    attention, kv_values = _attention(text, hidden, heads, kv_heads)
    recurrent, state = _recurrent(text, hidden) if layers["mamba"] else (0, 0)
    count, each = 2 if plain else 3, text.number("moe_intermediate_size", default=inner)
    shared = text.number(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        default=each * text.number("n_shared_experts", default=0),
    )
    matrices = {
        "attention": layers["attention"] * attention + layers["mamba"] * recurrent,
        "feed_forward": count * hidden * (layers["mlp"] * inner + layers["moe"] * shared),
        "experts": count * hidden * layers["moe"] * _experts(text) * each,
    }
    embedding, tied = hidden * text.number("vocab_size"), text.values.get("tie_word_embeddings")
    others = embedding * (1 if tied else 2) + _tower(config.part("vision_config"))
    values = heads * text.number("v_head_dim", "head_dim", default=hidden // heads or 1)
    divided = (values, layers["mlp"] and inner, layers["moe"] and math.gcd(each, shared))
    return Layout(
        divided_inputs=math.gcd(*divided),
        parameters=sum(matrices.values()) + others + layers["moe"] * hidden * _experts(text),
        kv_values=layers["attention"] * kv_values,
        heads=heads,
        kv_heads=1 if text.number("kv_lora_rank", default=0) else kv_heads,
        widest=count * inner + 4 * hidden,
        max_context=_max_context(text),
        kind="vision" if config.part("vision_config") else "generation",
        matrices=matrices,
        tied=embedding if tied else 0,
        state_values=8
        * layers["mamba"]
        * state,  # in float32, and a few copies for the prefix cache
    )
