"""Run one model on two results in turns, and say how their answers and their speed differ."""

from __future__ import annotations

import json
import math
import os
import queue
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from vllm_forge import process
from vllm_forge.context import Context, explain
from vllm_forge.errors import CheckError
from vllm_forge.smoke.environment import SCRIPTS, script
from vllm_forge.smoke.sandbox import RARE_COLLECTION, TIMEOUT, Sandbox
from vllm_forge.smoke.scripts.forge_report import MARK

MEASURES = ("prefill", "one stream", "16 streams")
ROUNDS = 11
SAME_LOGPROB = 1e-3
"""One wheel gives the same numbers every time, so this only allows for rounding in float32."""
SLOWDOWN = 1.1
"""A smaller ratio of times can come from where a process happens to get its memory."""
_ENGINE = {"max_model_len": 512, "kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.4}
Answers = Sequence[Sequence[tuple[int, float]]]


def compare_answers(first: Answers, second: Answers) -> dict[str, Any]:
    """After two answers have taken different tokens, the rest of them cannot be compared."""
    same, gaps = 0, [0.0]
    for a, b in zip(first, second, strict=True):
        for (token, logprob), (other, theirs) in zip(a, b, strict=True):
            gap = abs(logprob - theirs)
            gaps.append(gap if math.isfinite(gap) else 1e9)
            if token != other:
                break
        else:
            same += 1
    changed = same < len(first) or max(gaps) > SAME_LOGPROB
    return {
        "prompts": len(first),
        "same_tokens": same,
        "largest_gap": max(gaps),
        "changed": changed,
    }


def compare_speeds(first: Sequence[float], second: Sequence[float]) -> dict[str, Any]:
    """In tokens a second, from the same rounds. The noise is about a 95% interval of the median."""
    ratios = [a / b for a, b in zip(first, second, strict=True)]
    low, ratio, high = statistics.quantiles(ratios, n=4)
    noise = 1.58 * (high - low) / math.sqrt(len(ratios))
    return {
        "tokens_per_second": [round(statistics.median(each), 1) for each in (first, second)],
        "time_ratio": round(ratio, 3),
        "noise": round(noise, 3),
        "slower": ratio >= SLOWDOWN and ratio - noise > 1,
    }


@contextmanager
def _engine(box: Sandbox, name: str, model: Path) -> Iterator[Callable[[str], Any]]:
    """A function that has the engine do a task, and returns what came out."""
    ctx, pipe, heard = box.ctx, box.home / "tasks", queue.SimpleQueue[str]()
    os.mkfifo(pipe)
    engine = _ENGINE | {"dtype": ctx.settings.dtype or "auto"}
    argv = script(box.venv.python, SCRIPTS / "take_turns.py", pipe=pipe, model=model, engine=engine)
    env = box.env | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}
    del env[RARE_COLLECTION]  # the collector is a part of what is timed

    def listen(line: str) -> None:
        if line.startswith(MARK):
            heard.put(line.removeprefix(MARK))

    with (
        pipe.open("r+b", buffering=0) as tasks,
        process.start(argv, ctx.log, env=env, cwd=box.home, on_line=listen) as child,
    ):

        def do(task: str) -> Any:
            tasks.write(f"{task}\n".encode())
            for _ in range(TIMEOUT):
                with suppress(queue.Empty):
                    return json.loads(heard.get(timeout=1))
                if child.process.poll() is not None:
                    break
            raise CheckError(
                f"{name} does not run the model.\n{explain(child)}",
                "`fit` says whether a model runs here.",
            )

        yield do


def run(ctx: Context, boxes: Sequence[Sandbox], model: Path) -> dict[str, Any]:
    """Both stay loaded and take short turns, so that a change in the host's load meets both."""
    with ExitStack() as stack:
        engines = [
            stack.enter_context(_engine(box, name, model))
            for box, name in zip(boxes, "AB", strict=True)
        ]
        answers = compare_answers(*(do("answers") for do in engines))
        speeds: dict[str, list[list[float]]] = {name: [[], []] for name in MEASURES}
        with ctx.reporter.bar("rounds", "steps") as advance:
            for number in range(ROUNDS + 1):
                for name, found in speeds.items():
                    for side in (0, 1)[:: 1 if number % 2 else -1]:
                        found[side].append(engines[side](name))
                advance(number, ROUNDS)
    # The first round loads and tunes.
    speed = {name: compare_speeds(a[1:], b[1:]) for name, (a, b) in speeds.items()}
    return {"answers": answers, "speed": speed}
