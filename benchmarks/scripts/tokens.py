"""Tokens a second with vLLM's defaults, in eager mode: 16 prompts of 128 tokens, 64 new each."""

import json
import random
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[2], enforce_eager=True, max_model_len=256, kv_cache_memory_bytes=1 << 30)
    seeded = random.Random(0)

    def rate(prompts: int, new: int) -> float:
        asked = [
            {"prompt_token_ids": seeded.choices(range(100, 1000), k=128)} for _ in range(prompts)
        ]
        began = time.perf_counter()
        done = llm.generate(asked, SamplingParams(temperature=0, max_tokens=new, ignore_eos=True))
        return sum(len(each.outputs[0].token_ids) for each in done) / (time.perf_counter() - began)

    rate(2, 4)  # the first call loads and tunes
    Path(sys.argv[1]).write_text(json.dumps({"tokens a second": rate(16, 64)}), encoding="utf-8")
