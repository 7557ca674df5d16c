"""Time a model's first start with and without compiling, and compare `fit` with what happens."""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
import requests

from vllm_forge import process
from vllm_forge.context import explain
from vllm_forge.serving.endpoint import Endpoint

_TOOLKIT = (sys.executable, "-m", "vllm_forge")
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "VLLM_FORGE_CACHE", "TMPDIR")
_LOOK_SECONDS = 2


def memory(child: process.Child) -> int:
    """Proportional set sizes, so that what the processes share counts once."""
    top, total = psutil.Process(child.process.pid), 0
    for each in (top, *top.children(recursive=True)):
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


def _peak_during(child: process.Child, work: Callable[[], object]) -> int:
    with ThreadPoolExecutor(1) as pool:
        done, peak = pool.submit(work), 0
        while not wait([done], _LOOK_SECONDS).done:
            peak = max(peak, memory(child))
        done.result()
    return max(peak, memory(child))


def _run(argv: process.Argv, prefix: Path, model: str, port: int, log: Path) -> dict[str, float]:
    server, seeded = Endpoint(f"http://127.0.0.1:{port}/v1", None), random.Random(0)

    def seconds(count: int, prompt: int, new: int) -> float:
        body = {"model": model, "max_tokens": new, "ignore_eos": True, "temperature": 0}
        prompts = [seeded.choices(range(100, 1000), k=prompt) for _ in range(count)]
        began = time.monotonic()
        answer = server.request("completions", body | {"prompt": prompts}, seconds=900).json()
        assert answer["usage"]["completion_tokens"] == count * new, answer
        return time.monotonic() - began

    def first_reply() -> None:
        while child.process.poll() is None:
            with suppress(requests.ConnectionError):
                seconds(1, 8, 2)
                found["First reply, s"] = time.monotonic() - began
                return
            time.sleep(0.3)
        raise SystemExit(f"The server did not start: {explain(child)}")

    env = os.environ | {"PATH": process.search_path([prefix / "bin"]), "VLLM_NO_USAGE_STATS": "1"}
    found: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as empty:
        began, env = time.monotonic(), env | dict.fromkeys(CACHES, empty)
        with process.start(argv, process.Log(log), env=env) as child:
            peak = _peak_during(child, first_reply)
            peak = max(peak, _peak_during(child, lambda: seconds(16, 128, 4)))  # a full batch
            found["Prefill"] = 512 / seconds(1, 512, 1)
            found["One stream"] = 64 / seconds(1, 8, 64)
            found["16 streams"] = 16 * 32 / seconds(16, 8, 32)
            return found | {"Peak MiB": max(peak, memory(child)) >> 20}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serve", description=__doc__)
    parser.add_argument("prefix", type=Path, help="what `install` made")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8123)
    parser.add_argument("--log", type=Path, default=Path("serve.log"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="run a plain `vllm serve` too")
    given = parser.parse_args()
    prefix, model, port = given.prefix.resolve(), given.model, f"--port={given.port}"
    commands, estimates = {}, {}
    for mode in ("off", "on"):
        words = [model, f"--prefix={prefix}", f"--compile={mode}"]
        fit = json.loads(subprocess.check_output([*_TOOLKIT, "fit", *words, "--json"]))
        name = f"serve --compile {mode}"
        commands[name], estimates[name] = (
            [*_TOOLKIT, "serve", *words, port],
            fit["peak_bytes"] >> 20,
        )
    if given.plain:
        # Left alone, vLLM gives its worker nine tenths of all memory, and the machine may stall.
        cache = f"--kv-cache-memory-bytes={fit['kv_cache_bytes']}"
        vllm = str(prefix / "bin/vllm")
        commands["vllm serve"] = [vllm, "serve", model, "--host=127.0.0.1", port, cache]
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(given.runs):
        for name, argv in commands.items():
            runs[name].append(_run(argv, prefix, model, given.port, given.log))
            print(name, runs[name][-1], file=sys.stderr, flush=True)
    columns = [*runs[name][0], "`fit`, MiB"]
    print(f"| | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, rows in runs.items():
        cells = (f"{statistics.median(row[key] for row in rows):.1f}" for key in rows[0])
        print(f"| `{name}` | {' | '.join(cells)} | {estimates.get(name, '')} |")


if __name__ == "__main__":
    main()
