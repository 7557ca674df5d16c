"""Time one engine on one model. `argv` has a file for the answer, and the engine's description.

It runs in an environment that has vLLM, or llama-cpp-python.
"""

import json
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Generate = Callable[[list[list[int]], int], list[list[int]]]
"""Takes prompts and a number of new tokens, and gives the greedy tokens for each."""

PREFILL, STREAMS, CONTEXT = 256, 16, 512
REPEATING = [504, 260, 338, 751, 417] * 4


def _vllm(model: str, **options: Any) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        enforce_eager=True,
        max_model_len=CONTEXT,
        max_num_seqs=STREAMS,
        kv_cache_memory_bytes=1 << 28,
        enable_prefix_caching=False,
        **options,
    )

    def generate(prompts: list[list[int]], new: int) -> list[list[int]]:
        greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        if (
            prompts[0] == REPEATING
        ):  # random weights would not repeat it, so they are kept to its tokens
            greedy.allowed_token_ids = sorted(set(REPEATING))
        done = llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
        return [list(each.outputs[0].token_ids) for each in done]

    return generate


def _llama_cpp(model: str, threads: int) -> Generate:
    import llama_cpp as c
    import numpy as np

    c.llama_backend_init()
    weights = c.llama_model_load_from_file(model.encode(), c.llama_model_default_params())
    options = c.llama_context_default_params()
    options.n_ctx, options.n_seq_max = STREAMS * CONTEXT, STREAMS
    options.n_threads = options.n_threads_batch = threads
    context, batch = c.llama_init_from_model(weights, options), c.llama_batch_init(2048, 0, 1)
    size = c.llama_vocab_n_tokens(c.llama_model_get_vocab(weights))

    def generate(prompts: list[list[int]], new: int) -> list[list[int]]:
        c.llama_memory_clear(c.llama_get_memory(context), False)
        texts, read = [list(each) for each in prompts], [0] * len(prompts)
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


def main(answer: Path, engine: dict[str, Any], measures: list[str], new: int) -> None:
    generate = _vllm(**engine) if engine.pop("kind") == "vllm" else _llama_cpp(**engine)
    seeded = random.Random(0)

    def prompt(length: int) -> list[int]:
        return seeded.choices(range(100, 1000), k=length)

    tasks = {
        "Prefill": ([prompt(PREFILL)], 1),
        "One stream": ([prompt(2)], new),
        f"{STREAMS} streams": ([prompt(2) for _ in range(STREAMS)], new // 2),
        "Repeating": ([REPEATING], 2 * new),
    }
    generate([prompt(8), prompt(8)], 3)  # the first call loads and tunes
    # The peak starts again, since vLLM maps the whole checkpoint while it loads.
    Path("/proc/self/clear_refs").write_text("5")
    figures, tokens = {}, {}
    for name in measures:
        prompts, count = tasks[name]
        began = time.perf_counter()
        tokens[name] = generate(prompts, count)
        done = PREFILL if name == "Prefill" else len(prompts) * count
        figures[name] = done / (time.perf_counter() - began)
    figures["Peak MiB"] = (
        int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    )
    answer.write_text(json.dumps({"figures": figures, "tokens": tokens}), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
