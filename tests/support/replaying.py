"""Run by an installation's Python: what replay does with a plain model, and with each obstacle."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import tomllib
import torch
from vllm import LLM, SamplingParams, _cpu_replay

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "src/vllm_forge/smoke/scripts"))
CASES = tomllib.loads((ROOT / "build_matrix/checks/models.toml").read_text())
PROMPTS = [{"prompt_token_ids": list(range(n, 2 * n))} for n in (3, 120, 40)]
found = {}


@contextmanager
def engine(name, **options):
    from forge_checkpoints import make_model

    folder, described = Path(sys.argv[1], name), CASES["checkpoints"][name]
    config = CASES["checkpoints"]["llama"]["config"] | described["config"]
    make_model(described["architecture"], config, folder)
    options |= {"skip_tokenizer_init": True, "distributed_executor_backend": "uni"}
    llm = LLM(
        str(folder), dtype="float32", enable_prefix_caching=False, **CASES["engine"], **options
    )
    yield llm
    llm.llm_engine.engine_core.shutdown()


def ask(llm, prompts):
    """The second prompt grows into another block of the KV cache."""
    asked = SamplingParams(temperature=0.9, seed=7, max_tokens=20, ignore_eos=True, logprobs=0)
    outputs = (each.outputs[0] for each in llm.generate(prompts, asked, use_tqdm=False))
    return [[list(each.token_ids), each.cumulative_logprob] for each in outputs]


def run(name, llm):
    play = patch.object(
        _cpu_replay._Step, "play", autospec=True, side_effect=_cpu_replay._Step.play
    )
    with play as played, patch.object(_cpu_replay, "logger") as logger:
        answers = ask(llm, PROMPTS)
    replayed = max(0, played.call_count - 1)  # the first one is compared with the model
    found[name] = {"answers": answers, "replayed": replayed, "log": str(logger.mock_calls)}


@contextmanager
def changed(llm, function, file=__file__):
    """As code in `file` would change the last norm. `apply_model` is a request to the worker."""
    function.__code__ = function.__code__.replace(co_filename=file)
    (norm,) = llm.apply_model(lambda model: model.model.norm)
    with patch.object(norm, "forward", function):
        yield


with engine("llama") as llm:
    (norm,) = llm.apply_model(lambda model: model.model.norm)
    run("plain", llm)
    found["plain"]["alone"] = ask(llm, PROMPTS[:1])[0]
    with norm.register_forward_hook(lambda *_: None):
        run("a hook", llm)
    with patch.dict(os.environ, FORGE_CPU_REPLAY="0"):
        llm.apply_model(lambda _: None)
        run("switched off", llm)
    with changed(llm, lambda x: x * 2):
        run("changed code", llm)
    with changed(llm, lambda x: x * x.sum().item(), torch.__file__):
        run("a read", llm)
    steps = iter(range(2, 999))
    with changed(llm, lambda x: x * next(steps), torch.__file__):
        run("hidden state", llm)
    llm.apply_model(lambda _: None)
    ask(llm, PROMPTS)
    llm.apply_model(lambda _: setattr(norm.weight, "data", norm.weight.data.flip(0)))
    run("new weights", llm)
with engine("qwen3-moe") as llm:
    run("experts", llm)
with engine("llama", enable_lora=True, max_lora_rank=8) as llm:
    run("LoRA", llm)
print(json.dumps(found))
