"""Time a first and a second start of `serve`, for several installations of vllm-forge in turn."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import requests

from benchmarks.serve import CACHES, memory
from vllm_forge import process
from vllm_forge.context import explain
from vllm_forge.serving.endpoint import Endpoint


def _cpu_seconds(child: process.Child) -> float:
    top = psutil.Process(child.process.pid)
    return sum(sum(each.cpu_times()[:4]) for each in (top, *top.children(recursive=True)))


def _start(program: str, prefix: str, given: argparse.Namespace, caches: str) -> tuple[float, ...]:
    """The seconds to a reply, the CPU's seconds, and the MiB that all processes then take."""
    argv: process.Argv = [program, "serve", given.model, "--prefix", prefix]
    server = Endpoint(f"http://127.0.0.1:{given.port}/v1", None)
    env = os.environ | dict.fromkeys(CACHES, caches) | {"VLLM_FORGE_PORT": str(given.port)}
    body, began = {"model": given.model, "prompt": "1, 2,", "max_tokens": 2}, time.monotonic()
    with process.start(argv, process.Log(given.log), env=env) as child:
        while child.process.poll() is None:
            with suppress(requests.ConnectionError):
                server.request("completions", body, seconds=900).raise_for_status()
                return time.monotonic() - began, _cpu_seconds(child), memory(child) >> 20
            time.sleep(0.1)
    raise SystemExit(f"The server did not start: {explain(child)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("pairs", nargs="+", help="each one's bin/vllm-forge, and then its prefix")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8123)
    parser.add_argument("--log", type=Path, default=Path(os.devnull))
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    found: defaultdict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
    for program, prefix in [*zip(given.pairs[::2], given.pairs[1::2], strict=True)] * given.runs:
        with tempfile.TemporaryDirectory() as empty:
            for turn in ("first", "second"):
                found[program, turn].append(_start(program, prefix, given, empty))
                print(program, turn, *found[program, turn][-1], file=sys.stderr, flush=True)
    print("| | Start | To a reply, s | CPU, s | Memory, MiB |\n|" + " --- |" * 5)
    for (program, turn), runs in found.items():
        seconds, cpu, size = map(statistics.median, zip(*runs, strict=True))
        print(f"| {program} | {turn} | {seconds:.1f} | {cpu:.1f} | {size:.0f} |")


if __name__ == "__main__":
    main()
