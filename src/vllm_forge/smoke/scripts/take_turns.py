"""Load a model once, and then do each task that a pipe names. Answers go to standard output."""

import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forge_report import MARK, arguments

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, there was a small village by the sea. Every morning, the fishermen " * 5,
    "1, 1, 2, 3, 5, 8, 13,",
)
SHAPES = {"prefill": (1, 256, 1), "one stream": (1, 2, 16), "16 streams": (16, 2, 8)}
"""The prompts, the tokens of each, and the new tokens of each."""


def main(pipe: str, model: str, engine: dict[str, Any]) -> None:
    from vllm import LLM, SamplingParams

    llm = LLM(model, enforce_eager=True, enable_prefix_caching=False, max_num_seqs=16, **engine)

    def generate(prompts: Any, new: int, **more: Any) -> list[Any]:
        greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, **more)
        return [each.outputs[0] for each in llm.generate(prompts, greedy, use_tqdm=False)]

    def answers() -> list[list[tuple[int, float]]]:
        return [
            [
                (token, step[token].logprob)
                for token, step in zip(out.token_ids, out.logprobs, strict=True)
            ]
            for out in generate(list(PROMPTS), 32, logprobs=0)
        ]

    def speed(count: int, length: int, new: int) -> float:
        seeded = random.Random(0)
        prompts = [
            {"prompt_token_ids": seeded.choices(range(5, 200), k=length)} for _ in range(count)
        ]
        began = time.perf_counter()
        generate(prompts, new, detokenize=False)
        return count * (new if new > 1 else length) / (time.perf_counter() - began)

    tasks: dict[str, Callable[[], object]] = {"answers": answers}
    with Path(pipe).open() as lines:
        for name in map(str.strip, lines):
            done = tasks[name]() if name in tasks else speed(*SHAPES[name])
            print("\n" + MARK + json.dumps(done), flush=True)


if __name__ == "__main__":
    main(**arguments())
