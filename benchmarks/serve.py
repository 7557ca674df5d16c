"""Compare `serve` with a plain `vllm serve` of its environment, and `fit` with what happens."""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from vllm_forge import process
from vllm_forge.context import explain
from vllm_forge.serving.endpoint import Endpoint

_RUNS, _REQUESTS, _PROMPT_TOKENS, _NEW_TOKENS = 5, 16, 128, 64
_TOOLKIT = (sys.executable, "-m", "vllm_forge")


def _memory(child: process.Child) -> int:
    """Proportional set sizes, so that what the processes share counts once."""
    top, total = psutil.Process(child.process.pid), 0
    for each in (top, *top.children(recursive=True)):
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


def _load(server: Endpoint, model: str, seed: int, new: int) -> float:
    def ask(number: int) -> int:
        prompt = random.Random(seed + number).choices(range(100, 1000), k=_PROMPT_TOKENS)
        body = {"model": model, "prompt": prompt, "max_tokens": new, "ignore_eos": True}
        answer = server.request("completions", body | {"temperature": 0}, seconds=900).json()
        return int(answer["usage"]["completion_tokens"])

    began = time.monotonic()
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return sum(pool.map(ask, range(_REQUESTS))) / (time.monotonic() - began)


def _run(argv: process.Argv, prefix: Path, model: str, port: int, log: Path) -> dict[str, float]:
    env = os.environ | {"PATH": process.search_path([prefix / "bin"]), "VLLM_NO_USAGE_STATS": "1"}
    server, peak = Endpoint(f"http://127.0.0.1:{port}/v1", None), 0
    with process.start(argv, process.Log(log), env=env) as child:
        while not any("startup complete" in line for line in list(child.lines)):
            if child.process.poll() is not None:
                raise SystemExit(f"The server did not start: {explain(child)}")
            peak = max(peak, _memory(child))
            time.sleep(2)
        _load(server, model, 0, 4)  # the first requests compile and tune
        rate = _load(server, model, 100, _NEW_TOKENS)
        peak = max(peak, _memory(child))
    (tokens,) = set(re.findall(r"KV cache size: ([\d,]+) tokens", "\n".join(child.lines)))
    return {
        "tokens a second": rate,
        "peak MiB": peak >> 20,
        "KV tokens": int(tokens.replace(",", "")),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serve", description=__doc__)
    parser.add_argument("prefix", type=Path, help="what `install` made")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8123)
    parser.add_argument("--log", type=Path, default=Path("serve.log"))
    parser.add_argument("--runs", type=int, default=_RUNS)
    given = parser.parse_args()
    prefix, model, port = given.prefix.resolve(), given.model, f"--port={given.port}"
    fit = json.loads(
        subprocess.check_output([*_TOOLKIT, "fit", model, f"--prefix={prefix}", "--json"])
    )
    # Left alone, vLLM gives its worker nine tenths of all memory, and the machine may stall.
    cache = f"--kv-cache-memory-bytes={fit['kv_cache_bytes']}"
    commands = {
        "serve": [*_TOOLKIT, "serve", model, f"--prefix={prefix}", port],
        "vllm serve": [str(prefix / "bin/vllm"), "serve", model, "--host=127.0.0.1", port, cache],
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(given.runs):
        for name, argv in commands.items():
            runs[name].append(_run(argv, prefix, model, given.port, given.log))
            print(name, runs[name][-1], file=sys.stderr, flush=True)
    print("| | Tokens a second | Peak MiB | KV tokens |\n| --- | --- | --- | --- |")
    for name, rows in runs.items():
        cells = (f"{statistics.median(row[key] for row in rows):.1f}" for key in rows[0])
        print(f"| `{name}` | {' | '.join(cells)} |")
    tokens = fit["kv_cache_bytes"] // fit["kv_bytes_per_token"]
    print(f"| `fit` | | {fit['peak_bytes'] >> 20} | {tokens} |")


if __name__ == "__main__":
    main()
