"""Run a step of decoding from a tape, without the model's Python. Added to vLLM by vllm-forge.

A tape holds for one number of requests. It is used only if all the Python that ran is code that we
have seen, and if a later step gave the same bits with the tape as without it.
"""

import os
import sys
import sysconfig
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from vllm import _cpu_variant
from vllm._cpu_tape import Recording, Tape, Unrepeatable
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger

SEEN = (
    "vllm/_cpu_ops.py",
    "vllm/_custom_ops.py",
    "vllm/compilation/breakable_cudagraph.py",
    "vllm/compilation/decorators.py",
    "vllm/distributed/kv_transfer/kv_transfer_state.py",
    "vllm/distributed/parallel_state.py",
    "vllm/distributed/utils.py",
    "vllm/forward_context.py",
    "vllm/ir/op.py",
    "vllm/ir/ops/*.py",
    "vllm/model_executor/custom_op.py",
    "vllm/model_executor/kernels/linear/int8/cpu.py",
    "vllm/model_executor/kernels/linear/mixed_precision/cpu.py",
    "vllm/model_executor/layers/activation.py",
    "vllm/model_executor/layers/attention/attention.py",
    "vllm/model_executor/layers/attention/kv_transfer_utils.py",
    "vllm/model_executor/layers/fusion/*.py",
    "vllm/model_executor/layers/layernorm.py",
    "vllm/model_executor/layers/linear.py",
    "vllm/model_executor/layers/quantization/auto_awq.py",
    "vllm/model_executor/layers/quantization/auto_gptq.py",
    "vllm/model_executor/layers/quantization/compressed_tensors/compressed_tensors.py",
    "vllm/model_executor/layers/quantization/compressed_tensors/schemes/*.py",
    "vllm/model_executor/layers/quantization/fp8.py",
    "vllm/model_executor/layers/quantization/inc/inc_linear.py",
    "vllm/model_executor/layers/quantization/inc/schemes/inc_wna16_linear.py",
    "vllm/model_executor/layers/rotary_embedding/base.py",
    "vllm/model_executor/layers/rotary_embedding/common.py",
    "vllm/model_executor/layers/utils.py",
    "vllm/model_executor/layers/vocab_parallel_embedding.py",
    "vllm/model_executor/models/gemma3.py",
    "vllm/model_executor/models/interfaces.py",
    "vllm/model_executor/models/llama.py",
    "vllm/model_executor/models/mistral.py",
    "vllm/model_executor/models/qwen3.py",
    "vllm/model_executor/models/transformers/*.py",
    "vllm/model_executor/models/transformers/fusers/*.py",
    "vllm/platforms/interface.py",
    "vllm/utils/torch_utils.py",
    "vllm/v1/attention/backends/cpu_attn.py",
)
"""The build compares these files with those of the release; see replaced.toml."""
_ALSO_KNOWN = (
    *(f"vllm/_cpu_{name}.py" for name in ("dense", "eight_bit", "matrix", "products", "quantize")),
    *(f"vllm/_cpu_{name}.py" for name in ("norms", "replay", "tape", "variant")),
    "kernels/_internals/layer/layer.py",
    "torch/*",
    "transformers/*_utils.py",
    "transformers/activations.py",
    "transformers/modeling_layers.py",
    "transformers/utils/*",
    "transformers/models/llama/*",
    "transformers/models/phi3/*",
    "transformers/models/qwen2/*",
)
_MOST_REQUESTS = 64
"""With more, Python is a small part of a step."""
_INPUTS = ("input_ids", "positions")
_OF_ATTENTION = ("query_start_loc", "seq_lens", "block_table", "scheduler_metadata")
_OF_EACH_STEP = (
    "sample_tokens",
    "take_draft_token_ids",
    "check_health",
    "next_kv_transfer_poll_time",
)

logger = init_logger(__name__)


def _is_known(file: str) -> bool:
    """vLLM may lie apart from the other packages."""
    roots = {Path(each).parents[1] for each in (__file__, torch.__file__)}
    for root in filter(Path(file).is_relative_to, roots):
        name = str(Path(file).relative_to(root))
        return any(fnmatchcase(name, pattern) for pattern in (*SEEN, *_ALSO_KNOWN))
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen ", "<string>"))
    return is_standard and "site-packages" not in file


def _of_step(context: Any, key: tuple[str, str]) -> Any:
    layer, field = key
    return getattr(context.attn_metadata[layer], field) if field else context.slot_mapping[layer]


def _need_plain(runner: Any) -> None:
    config = runner.vllm_config
    layers = config.compilation_config.static_forward_context.values()
    obstacles = {
        "FORGE_CPU_REPLAY is 0": os.environ.get("FORGE_CPU_REPLAY") == "0",
        "the model is compiled": config.compilation_config.mode,
        "it has several workers": config.parallel_config.world_size_across_dp > 1,
        "LoRA is on": config.lora_config,
        "another server shares its KV cache": config.kv_transfer_config,
        "it has experts, or other layers than plain attention": any(
            type(each).__name__ != "Attention" for each in layers
        ),
        "a module has a hook": torch.nn.modules.module._has_any_global_hook()
        or any(each._forward_hooks or each._forward_pre_hooks for each in runner.model.modules()),
        "a profiler or a debugger is running": sys.getprofile() or sys.gettrace(),
    }
    for why in filter(obstacles.get, obstacles):
        raise Unrepeatable(why)


class _Step:
    """For one number of requests."""

    def __init__(self, runner: Any, inputs: dict[str, Any]) -> None:
        self.inputs = {name: inputs[name].clone() for name in _INPUTS}
        self.recording = Recording(lambda: runner.model(**inputs | self.inputs))
        self.is_proven = False

    def make_tape(self, context: Any) -> None:
        if unknown := sorted(file for file in self.recording.files if not _is_known(file)):
            raise Unrepeatable(f"we have not seen the code in {', '.join(unknown)}")
        keys = [(layer, field) for layer in context.attn_metadata for field in ("", *_OF_ATTENTION)]
        self.tape = Tape(self.recording, {key: _of_step(context, key) for key in keys})
        del self.recording

    def play(self, inputs: dict[str, Any], context: Any) -> Any:
        for name, own in self.inputs.items():
            own.copy_(inputs[name])
        return self.tape.play(lambda key: _of_step(context, key))


class _Steps:
    def __init__(self) -> None:
        self.hooks = RemovableHandle.next_id
        self.counts: Counter[int] = Counter()
        self.recorded: dict[int, _Step] = {}
        self.is_refused = False

    def learn(self, runner: Any, inputs: dict[str, Any], context: Any) -> Any:
        """The model's result. A step writes only its own keys and values, and may run twice."""
        size, result = len(inputs["positions"]), None
        self.counts[size] += 1
        try:
            if step := self.recorded.get(size):
                if not torch.equal(inputs["positions"], step.inputs["positions"]):
                    played, result = step.play(inputs, context), runner.model(**inputs)
                    if not torch.equal(played, result):
                        raise Unrepeatable("a recorded step gave another result than the model")
                    step.is_proven = True
                    logger.info_once("Steps of decoding are replayed without the model's Python.")
            elif self.counts[size] > 1:
                _need_plain(runner)
                step = _Step(runner, inputs)
                result = step.recording.result
                step.make_tape(context)
                self.recorded[size] = step
        except Unrepeatable as why:
            logger.info_once(f"Steps of decoding are not replayed: {why}.")
            self.is_refused = True
            self.recorded.clear()
        return runner.model(**inputs) if result is None else result


_steps: dict[int, _Steps] = {}


def forget_unless_routine(request: str) -> None:
    """Any other request to the worker may change the model, as one to reload its weights does."""
    if request not in _OF_EACH_STEP:
        _steps.clear()


def _is_decoding(inputs: dict[str, Any], described: Any) -> bool:
    given = tuple(name for name, value in inputs.items() if value is not None)
    if given != _INPUTS or not isinstance(described, dict) or inputs["positions"].dim() != 1:
        return False
    first = next(iter(described.values()), None)
    is_plain = getattr(first, "causal", None) is True and getattr(first, "max_query_len", 0) == 1
    return is_plain and len(inputs["positions"]) <= _MOST_REQUESTS


def forward(runner: Any, inputs: dict[str, Any]) -> Any:
    context = get_forward_context()
    if "replay" not in _cpu_variant.TUNING or not _is_decoding(inputs, context.attn_metadata):
        return runner.model(**inputs)
    steps = _steps.get(id(runner.model))
    if not steps or steps.hooks != RemovableHandle.next_id:
        steps = _steps[id(runner.model)] = _Steps()
    if (step := steps.recorded.get(len(inputs["positions"]))) and step.is_proven:
        return step.play(inputs, context)
    return runner.model(**inputs) if steps.is_refused else steps.learn(runner, inputs, context)
