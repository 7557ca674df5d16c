"""Time one engine on one model. `argv[1]` describes the engine.

Each line of the input names a measure, and gets a line with its result on the file descriptor
`argv[2]`. It runs in an environment that has vLLM, or llama-cpp-python.
"""

import json
import os
import random
import re
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

Generate = Callable[[list[list[int]], int, float], object]
"""Takes prompts, a number of new tokens and a temperature, and gives the answers."""

PREFILL, STREAMS, LONG = 256, 16, 4097
"""vLLM reads a prompt's last block again, so the long prompt has just one token in it."""
REPEATING = [504, 260, 338, 751, 417] * 4


def _vllm(model: str, **options: Any) -> Generate:
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": LONG + 127, "max_num_seqs": STREAMS, "kv_cache_memory_bytes": 1 << 28}
    llm = LLM(model, enforce_eager=True, **sizes, **options)

    def generate(prompts: list[list[int]], new: int, temperature: float) -> object:
        asked = SamplingParams(
            temperature=temperature, max_tokens=new, ignore_eos=True, detokenize=False
        )
        if prompts[0] == REPEATING:  # random weights would not repeat it by themselves
            asked.allowed_token_ids = sorted(set(REPEATING))
        done = llm.generate([{"prompt_token_ids": p} for p in prompts], asked, use_tqdm=False)
        return [list(each.outputs[0].token_ids) for each in done]

    return generate


def _server(url: str) -> Generate:
    def generate(prompts: list[list[int]], new: int, temperature: float) -> object:
        asked = {"prompt": prompts, "max_tokens": new, "temperature": temperature}
        body = json.dumps(asked | {"ignore_eos": True, "stream": True}).encode()
        headers = {"Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(f"{url}/completions", body, headers)) as reply:
            events = [json.loads(line[5:]) for line in reply if line.startswith(b"data: {")]
        return "".join(event["choices"][0]["text"] for event in events)

    return generate


def _llama_cpp(model: str, threads: int) -> Generate:
    import llama_cpp as c
    import numpy as np

    c.llama_backend_init()
    weights = c.llama_model_load_from_file(model.encode(), c.llama_model_default_params())
    size = c.llama_vocab_n_tokens(c.llama_model_get_vocab(weights))
    batch = c.llama_batch_init(LONG, 0, 1)
    kept: list[int] = []

    @cache
    def context_for(is_long: bool) -> Any:
        options = c.llama_context_default_params()
        options.n_ctx, options.n_seq_max = (LONG + 127, 1) if is_long else (STREAMS * 512, STREAMS)
        options.n_threads = options.n_threads_batch = threads
        options.n_batch = LONG
        return c.llama_init_from_model(weights, options)

    def generate(prompts: list[list[int]], new: int, _: float) -> object:
        context = context_for(is_long := len(prompts[0]) == LONG)
        texts = [list(each) for each in prompts]
        read = [LONG - 1 if text == kept else 0 for text in texts]  # as vLLM's prefix cache does
        c.llama_memory_seq_rm(c.llama_get_memory(context), -1, read[0], -1)
        kept[:] = prompts[0] if is_long else kept
        for _ in range(new):
            count, lasts = 0, []
            for number, text in enumerate(texts):
                for position in range(read[number], len(text)):
                    batch.token[count], batch.pos[count] = text[position], position
                    batch.n_seq_id[count], batch.seq_id[count][0] = 1, number
                    batch.logits[count] = position == len(text) - 1
                    count += 1
                read[number] = len(text)
                lasts.append(count - 1)
            batch.n_tokens = count
            assert c.llama_decode(context, batch) == 0
            for text, last in zip(texts, lasts, strict=True):
                logits = np.ctypeslib.as_array(c.llama_get_logits_ith(context, last), (size,))
                text.append(int(logits.argmax()))
        return [text[-new:] for text in texts]

    return generate


def _measure(generate: Generate, name: str, seed: int, new: int) -> dict[str, object]:
    seeded = random.Random(0 if name == "Long context" else seed)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [seeded.choices(range(100, 1000), k=length) for _ in range(count)]

    asked, new, temperature = {
        "Long context": (prompts(1, LONG), new, 0),
        "Prefill": (prompts(1, PREFILL), 1, 0),
        "One stream": (prompts(1, 2), new, 0),
        "16 streams": (prompts(STREAMS, 2), new // 2, 0),
        "16 sampled": (prompts(STREAMS, 2), new // 2, 0.8),
        "Repeating": ([REPEATING], 2 * new, 0),
    }[name]
    began = time.perf_counter()
    answer = generate(asked, new, temperature)
    speed = (PREFILL if name == "Prefill" else len(asked) * new) / (time.perf_counter() - began)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {"speed": speed, "answer": answer, "peak": int(peak) / 1024}


def main(engine: dict[str, Any], answers: int) -> None:
    kinds: dict[str, Callable[..., Generate]] = {
        "vllm": _vllm,
        "server": _server,
        "llama.cpp": _llama_cpp,
    }
    generate = kinds[engine.pop("kind")](**engine)
    # The peak starts again, since vLLM maps the whole checkpoint while it loads.
    Path("/proc/self/clear_refs").write_text("5")
    with os.fdopen(answers, "w") as out:
        for line in sys.stdin:
            print(json.dumps(_measure(generate, *json.loads(line))), file=out, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
