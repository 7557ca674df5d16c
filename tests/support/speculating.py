"""Run in an installation: ask one model the same with each engine, and print the answers."""

import json
import multiprocessing
import sys

from transformers import AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

REPEATING, LONGEST = "one two three four, " * 6, "a b c d " * 37
SCHEMA = {"type": "array", "items": {"enum": ["red", "blue"]}, "minItems": 6}
REQUESTS = [
    (REPEATING, {"logprobs": 2, "prompt_logprobs": 1}),
    (REPEATING, {"temperature": 0.7, "seed": 3, "top_p": 0.9}),
    (REPEATING, {"frequency_penalty": 0.8, "repetition_penalty": 1.2}),
    (REPEATING, {"bad_words": [" three four"], "min_tokens": 9, "stop": ["zebra"]}),
    (
        '["red", "blue", "red", "blue"]',
        {"structured_outputs": StructuredOutputsParams(json=SCHEMA)},
    ),
    (LONGEST, {}),  # it runs into the end of the context
    ("a b c d " * 32 + "a", {}),  # the second time, all but one token are in the prefix cache
    ("x", {"max_tokens": 1}),
]


def answers(engine):
    try:
        return ask(engine)
    except ValueError as error:
        return {"error": str(error)}


def ask(engine):
    llm = LLM(
        sys.argv[1],
        dtype="float32",
        enforce_eager=True,
        max_model_len=len(AutoTokenizer.from_pretrained(sys.argv[1]).encode(LONGEST)) + 11,
        max_num_seqs=8,
        kv_cache_memory_bytes=1 << 26,
        disable_log_stats=False,
        **{"max_num_batched_tokens": 96} | engine,
    )
    texts = [text for text, _ in REQUESTS]
    asked = [SamplingParams(**{"temperature": 0, "max_tokens": 20} | own) for _, own in REQUESTS]
    done = llm.generate(texts, asked) + llm.generate(texts[-2], asked[-2])
    counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    return {
        "tokens": [list(each.outputs[0].token_ids) for each in done],
        "logprob": done[0].outputs[0].cumulative_logprob,
        "kept": counts.get("vllm:spec_decode_num_accepted_tokens"),
        "drafted": counts.get("vllm:spec_decode_num_draft_tokens"),
        "preempted": counts["vllm:num_preemptions"],
    }


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print("\n" + json.dumps(pool.map(answers, json.loads(sys.argv[2]), chunksize=1)))
