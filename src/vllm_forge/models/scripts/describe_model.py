"""Have vLLM build a model on the meta device, and write down its shapes. No weight is read.

The arguments are a file, and then those of `vllm serve`. The file describes the checkpoint, and is
replaced with the answer. That has `layout`, or `unknown` with the reason. It has `refusal` if vLLM
would not start with these arguments, and `missing` for the parameters that the checkpoint lacks.
"""

import copy
import json
import math
import os
import re
import runpy
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

# The server's own parser, first of all, so that modules load in the order that they do there.
from vllm.entrypoints.cli.serve import ServeSubcommand

# isort: split
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED
from vllm import distributed
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

ANSWER = Path(sys.argv[1])
TOWER = re.compile(r"vis(ual|ion)|audio|encoder\.|projector|connector|\.(gate|router|kv_b_proj)$")
"""The layers that a checkpoint, or --quantize, may leave unquantised."""


class Refusal(Exception):
    pass


def reason(error: BaseException) -> str:
    if errors := getattr(error, "errors", None):  # pydantic's text starts with a count of errors
        first = errors()[0]
        text = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    else:
        is_sentence = isinstance(error, Refusal | ValueError | RuntimeError) and str(error)
        text = str(error) if is_sentence else f"{type(error).__name__}: {error}"
    return " ".join(text.split()).partition(" Supported architectures:")[0][:600]


def is_certain(error: Exception) -> bool:
    """Whether a server would fail too. A plugin's worker prepares more than we do here."""
    is_deliberate = isinstance(error, Refusal | ValueError | NotImplementedError)
    is_our_doing = re.search(r"meta|tokenizer|processor|remote_code", str(error), re.IGNORECASE)
    return is_deliberate and not is_our_doing and bool(current_platform.is_cpu())


def refusal(config: Any, error: Exception) -> str:
    settings = config and config.model_config
    if isinstance(error, Refusal) or not (settings and settings.using_transformers_backend()):
        return reason(error)
    names = " or ".join(settings.architectures)
    return f"it has no code for {names}, and cannot use that of transformers ({reason(error)})"


def parse(words: list[str]) -> Any:
    def refuse(_: Any, message: str) -> None:
        raise Refusal(message)

    FlexibleArgumentParser.error = refuse
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    options = parser.parse_args(["serve", *words])
    options.model, options.trust_remote_code = options.model_tag, False
    return options


def refuse_masked(settings: Any) -> None:
    """vLLM would let such a model generate, and it would repeat one word."""
    config = settings.hf_config
    generates = getattr(config, "is_decoder", False) or settings.is_encoder_decoder
    if settings.runner_type == "generate" and config.model_type in MASKED and not generates:
        raise Refusal("it is a masked model, which fills gaps in a text and cannot generate")


def configure(options: Any, **changes: Any) -> Any:
    options = copy.deepcopy(options)
    vars(options).update(changes)
    return AsyncEngineArgs.from_cli_args(options).create_engine_config(
        UsageContext.OPENAI_API_SERVER
    )


def build(config: Any) -> Any:
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            meeting = ANSWER.with_name("meeting").as_uri()
            distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            return initialize_model(config)


def kind(config: Any, model: Any) -> str:
    settings = config.model_config
    if settings.runner_type == "pooling":
        task = settings.get_pooling_task(tuple(model.pooler.get_supported_tasks()))
        if task == "classify":
            return "reranking" if settings.hf_config.num_labels == 1 else "classification"
        return "embeddings" if task == "embed" else "pooling"
    if getattr(model, "supports_transcription_only", False):
        return "speech"
    media = settings.multimodal_config
    if media and media.get_limit_per_prompt("image") and takes_images(model):
        return "vision"
    return "speech" if getattr(model, "supports_transcription", False) else "generation"


def takes_images(model: Any) -> bool:
    try:
        model.get_placeholder_str("image", 0)
    except ValueError:
        return False
    return True


def matrices(model: Any) -> dict[str, int]:
    """The parameters that a quantised checkpoint would hold in fewer bits."""
    found: Counter[str] = Counter()
    for name, module in model.named_modules():
        sizes = [p.numel() for p in module.parameters(recurse=False) if p.dim() > 1]
        if ".experts" in name:
            found["experts"] += sum(p.numel() for p in module.parameters(False) if p.dim() > 2)
        elif isinstance(module, LinearBase) and not TOWER.search(name):
            found["attention" if "attn" in name else "feed_forward"] += sum(sizes)
    return dict(found)


def cache(config: Any) -> dict[str, Any]:
    """Values for each token, and what a request holds besides: states, or an encoder's output."""
    settings, size = config.model_config, config.model_config.dtype.itemsize
    layers, longest = (
        get_layers_from_vllm_config(config, AttentionLayerBase),
        settings.max_model_len,
    )
    found: dict[str, Any] = dict.fromkeys(("kv_values", "state_values", "growing_values"), 0)
    counts: Counter[bool] = Counter()
    with set_current_vllm_config(config):
        current_platform.update_block_size_for_backend(config)
        for layer in layers.values():
            if getattr(layer, "kv_sharing_target_layer_name", None):
                continue
            backend, width = layer.get_attn_backend(), getattr(layer, "head_size", None)
            if width and not backend.supports_head_size(width):
                raise Refusal(f"vLLM's {backend.get_name()} kernels take no heads of size {width}")
            # From 0.35 on, the specification is one part of a layer's configuration.
            ask = getattr(layer, "get_kv_cache_config", None) or layer.get_kv_cache_spec
            if not (held := ask(config)):
                continue
            spec = getattr(held, "spec", held)
            counts[hasattr(spec, "head_size")] += 1
            if hasattr(spec, "head_size") and getattr(layer, "attn_type", "") != "encoder_decoder":
                found["kv_values"] += spec.page_size_bytes // spec.block_size // spec.dtype.itemsize
                if config.cache_config.cache_dtype != "auto":
                    found["kv_value_bytes"] = spec.dtype.itemsize
                continue
            most = held.max_memory_usage_bytes(config)
            settings.max_model_len = 1
            least = held.max_memory_usage_bytes(config)
            settings.max_model_len = longest
            found["state_values"] += (least + spec.page_size_bytes) // size
            found["growing_values"] += -((least - most) // longest // size)
    if states := counts[False]:  # vLLM pads the layers to groups of one size
        group = min(counts.values())
        found["state_values"] = found["state_values"] * (states + -states % group) // states
    return found | {"block": config.cache_config.block_size}


def layout(config: Any, model: Any) -> dict[str, Any]:
    settings, parallel = config.model_config, config.parallel_config
    linear = [module for module in model.modules() if isinstance(module, LinearBase)]
    hidden, text = settings.get_hidden_size(), settings.hf_text_config
    experts = getattr(text, "num_experts_per_tok", None) or 0
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", 0)
    widths = [module.output_size for module in linear]
    widths += [2 * experts * inner] if type(experts) is type(inner) is int else []
    named = ((n, m) for n, m in model.named_modules() if not TOWER.search(n))
    divided = [module.input_size for _, module in named if isinstance(module, RowParallelLinear)]
    divided += [inner] if experts and type(inner) is int else []
    tied = settings.runner_type == "generate" and getattr(text, "tie_word_embeddings", False)
    return cache(config) | {
        "kind": kind(config, model),
        "parameters": sum(p.numel() for p in model.parameters()),
        "matrices": matrices(model),
        "tied": hidden * settings.get_vocab_size() if tied else 0,
        "heads": settings.get_num_attention_heads(parallel) or 1,
        "kv_heads": settings.get_num_kv_heads(parallel) or 1,
        "widest": max(widths, default=hidden) * 3 // 2 + 4 * hidden,
        "divided_inputs": math.gcd(*divided),
        "max_context": settings.max_model_len,
        "chunked": bool(config.scheduler_config.enable_chunked_prefill),
    }


def missing(config: Any, model: Any) -> list[str]:
    with suppress(Exception), set_current_vllm_config(config):  # a loader may need real values
        find = runpy.run_path(str(Path(__file__).with_name("forge_weights.py")))["missing"]
        return list(find(config, model, json.loads(ANSWER.read_bytes())))
    return []


def describe(words: list[str]) -> dict[str, Any]:
    answer: dict[str, Any] = {}
    try:
        options = parse(words)
    except Exception as error:
        return {"refusal": reason(error), "unknown": reason(error)}
    try:
        asked = configure(options)
        refuse_masked(asked.model_config)
        is_quantised = bool(asked.quant_config)
    except OSError:
        raise
    except Exception as error:
        answer["refusal"], is_quantised = reason(error), True

    def unquantised(hf_config: Any) -> Any:
        if isinstance(options.hf_overrides, dict):
            hf_config.update(options.hf_overrides)
        for part in (hf_config, hf_config.get_text_config()):
            vars(part).pop("quantization_config", None)
        return hf_config

    # The whole model in one process, with the context that the model itself allows.
    whole = {f"{name}_parallel_size": 1 for name in ("tensor", "pipeline", "data")}
    whole |= dict.fromkeys(("max_model_len", "speculative_config"))  # type: ignore[arg-type]
    plain = {"quantization": None, "hf_overrides": unquantised} if is_quantised else {}
    config = None
    try:
        config = configure(options, **whole, **plain)
        answer["layout"] = layout(config, model := build(config))
        if not is_quantised:
            answer["missing"] = missing(config, model)
    except Exception as error:
        answer["unknown"] = reason(error)
        if is_certain(error) and (isinstance(error, Refusal) or not is_quantised):
            answer.setdefault("refusal", refusal(config, error))
    if is_quantised and answer.keys() == {"layout"}:
        try:
            config = configure(options, **whole)
            answer["missing"] = missing(config, build(config))
        except Exception as error:
            if is_certain(error):
                answer["refusal"] = reason(error)
    return answer


if __name__ == "__main__":
    # vLLM would start another Python for this, to keep CUDA out of the server's first process.
    registry._run_in_subprocess = lambda work: work()
    ANSWER.write_text(json.dumps(describe(sys.argv[2:])), encoding="utf-8")
    os._exit(0)  # taking torch down in good order takes seconds
