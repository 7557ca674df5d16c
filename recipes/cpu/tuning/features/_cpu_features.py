"""More features for vLLM's runner without Triton. Added to vLLM by vllm-forge.

An engine that asks for none of them keeps vLLM's own runner, and so does one that has Triton.
"""

from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Any

_ADDED = ("speculative decoding", "prompt embeddings", "custom logits processors")
"""As vLLM names them in its refusal."""
NGRAM_METHODS = ("ngram", "ngram_gpu")


def _keeps_a_state(model: Any) -> bool:
    """Such a state cannot be taken back when a draft turns out wrong."""
    return bool(model and (model.is_hybrid or model.is_attention_free))


def _limits_of_speculation(config: Any) -> Iterator[str]:
    asked, model, parallel = config.speculative_config, config.model_config, config.parallel_config
    draft = asked.draft_parallel_config
    limits = {
        f"the method {asked.method}": asked.method not in (*NGRAM_METHODS, "draft_model"),
        "a hybrid or state-space model": any(
            map(_keeps_a_state, (model, asked.draft_model_config))
        ),
        "an encoder-decoder model": model.is_encoder_decoder,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "a draft model on fewer workers": draft
        and draft.tensor_parallel_size != parallel.tensor_parallel_size,
        "parallel drafting": asked.parallel_drafting,
        f"{asked.rejection_sample_method} verification": asked.rejection_sample_method
        != "standard",
        "adaptive verification": asked.enable_adaptive_verification,
        "fast prefill for shared KV": config.cache_config.kv_sharing_fast_prefill,
        "watermarks": config.watermark_config,
        "trace replay": model.enable_trace_replay,
        "sampling masks": model.return_sampling_mask,
    }
    return (f"speculative decoding with {what}" for what, is_asked in limits.items() if is_asked)


def allow_more(unsupported: Callable[[Any], list[str]]) -> Callable[[Any], list[str]]:
    def still_unsupported(config: Any) -> list[str]:
        left = [feature for feature in unsupported(config) if feature not in _ADDED]
        model = config.model_config
        if model and model.enable_prompt_embeds and model.is_encoder_decoder:
            left.append("prompt embeddings for an encoder-decoder model")
        return [*left, *(_limits_of_speculation(config) if config.speculative_config else ())]

    return still_unsupported


def extended(runner: Any) -> Any:
    """`runner` is vLLM's choice. It has loaded nothing yet."""
    from vllm.platforms import current_platform

    config = runner.vllm_config
    model = config.model_config
    has_processors = model.logits_processors or entry_points(group="vllm.logits_processors")
    is_wanted = config.speculative_config or model.enable_prompt_embeds or has_processors
    if not (is_wanted and current_platform.uses_standalone_cpu_model_runner()):
        return runner
    from vllm._cpu_runner import ExtendedRunner
    from vllm._cpu_speculation import SpeculatingRunner

    return (SpeculatingRunner if config.speculative_config else ExtendedRunner)(
        config, runner.device
    )
