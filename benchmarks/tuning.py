"""Compare a tuned result, a stock one and llama.cpp, all held to AVX2, in alternating runs."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp
from benchmarks.wheel import cell
from vllm_forge import network, settings
from vllm_forge.backends.cpu import schema
from vllm_forge.cli.terminal import Plain
from vllm_forge.commands.compare import installed
from vllm_forge.context import Context
from vllm_forge.errors import ForgeError
from vllm_forge.smoke import environment
from vllm_forge.smoke.sandbox import Sandbox
from vllm_forge.wheels.artifact import open_artifact

_SCRIPTS = Path(__file__).with_name("scripts")
_SHAPE = "1b"
_USUAL, _REPEATING = ["Prefill", "One stream", "16 streams"], ["Repeating"]
_NGRAMS = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 4,
}
_CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Contender:
    python: Path
    env: dict[str, str]
    engine: dict[str, Any]
    measures: list[str]


def _made(python: Path, script: str, folder: Path, *given: Path) -> Path:
    if not (done := folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "log").open("a") as log:
            argv = [python, _SCRIPTS / script, *given, folder]
            subprocess.run(argv, check=True, stdout=log, stderr=log)
        done.touch()
    return folder


def _vllm(box: Sandbox, model: Path, dtype: str, measures: list[str], **more: Any) -> Contender:
    """In one process, and otherwise with the libraries and threads that `serve` gives it."""
    avx2, root = schema.targets()["cpu-x86"].variants[0], box.shared.dependencies.root
    preloads = [
        *box.venv.site_packages.glob("vllm/libs/libtcmalloc*"),
        *root.glob("lib/libiomp5.so"),
    ]
    env = (
        box.env
        | avx2.held_to
        | {
            "FORGE_CPU_VARIANT": avx2.name,
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
            "LD_PRELOAD": ":".join(map(str, preloads)),
            "TORCHDYNAMO_DISABLE": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, _CORES)),
            "OMP_NUM_THREADS": str(len(_CORES)),
        }
    )
    engine = {
        "kind": "vllm",
        "model": str(model),
        "dtype": dtype,
        "distributed_executor_backend": "uni",
    }
    return Contender(box.venv.python, env, engine | more, measures)


def _contenders(
    tuned: Sandbox, stock: Sandbox, model: Path, folder: Path, llama: Path
) -> Iterator[tuple[str, Contender]]:
    four_bit = _made(tuned.venv.python, "make_four_bit.py", folder / "gptq", model)
    ggufs = _made(llama, "make_gguf.py", folder / "gguf", model)
    yield "stock, float32", _vllm(stock, model, "float32", _USUAL)
    yield "stock, bfloat16", _vllm(stock, model, "bfloat16", _USUAL)
    yield "tuned, float32", _vllm(tuned, model, "float32", _USUAL)
    yield "tuned, bfloat16", _vllm(tuned, model, "bfloat16", _USUAL + _REPEATING)
    yield "tuned, n-grams", _vllm(tuned, model, "bfloat16", _REPEATING, speculative_config=_NGRAMS)
    yield "tuned, 4 bits", _vllm(tuned, four_bit, "bfloat16", _USUAL)
    for name in ("f16", "q4_0"):
        engine = {"kind": "llama.cpp", "model": f"{ggufs}/{name}.gguf", "threads": len(_CORES)}
        yield f"llama.cpp, {name.upper()}", Contender(llama, dict(os.environ), engine, _USUAL)


def _run(contender: Contender, folder: Path, new: int) -> Any:
    asked = json.dumps({"engine": contender.engine, "measures": contender.measures, "new": new})
    argv = [contender.python, _SCRIPTS / "speed.py", folder / "answer.json", asked]
    with (folder / "log").open("a") as log:
        if subprocess.run(argv, env=contender.env, stdout=log, stderr=log).returncode:  # type: ignore[arg-type]
            raise SystemExit(f"An engine did not run. See {log.name}.")
    return json.loads((folder / "answer.json").read_bytes())


def _report(runs: dict[str, list[Any]]) -> None:
    columns = [*_USUAL, *_REPEATING, "Peak MiB"]
    print(f"| | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, rows in runs.items():
        values = ([row["figures"][key] for row in rows if key in row["figures"]] for key in columns)
        *speeds, memory = values
        cells = [cell(each) if each else "" for each in speeds]
        print(f"| {name} | {' | '.join(cells)} | {statistics.median(memory):,.0f} |")
    texts = [row["tokens"].get("Repeating") for rows in runs.values() for row in rows]
    if len(found := [json.dumps(text) for text in texts if text]) > 1:
        print(f"The repeating prompt gave {len(set(found))} different texts in {len(found)} runs.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("tuned", type=Path, help="a result")
    parser.add_argument("stock", type=Path, help="a result of --tuning off")
    parser.add_argument("folder", type=Path, help="keeps llama.cpp and the models between calls")
    parser.add_argument(
        "--models", nargs="+", default=[_SHAPE, "HuggingFaceTB/SmolLM2-135M-Instruct"]
    )
    parser.add_argument("--only", nargs="+", default=[""], help="a part of each name to run")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    ctx, root = Context(settings.load({"smoke": "kernels"}), Plain()), given.folder.resolve()
    pair = [open_artifact(str(result)) for result in (given.tuned, given.stock)]
    with network.configured(ctx.settings), ExitStack() as stack:
        llama = llama_cpp.provide(root / "llama.cpp")
        tuned, stock = (stack.enter_context(installed(ctx, each, each)) for each in pair)
        for name in given.models:
            folder = root / Path(name).name
            if name == _SHAPE:
                model = _made(tuned.venv.python, "make_model.py", folder / "bfloat16")
            else:
                model = environment.model_folder(ctx, tuned.shared, name)
            every = _contenders(tuned, stock, model, folder, llama)
            chosen = {label: each for label, each in every if any(p in label for p in given.only)}
            runs: dict[str, list[Any]] = {label: [] for label in chosen}
            for _ in range(given.runs):
                for label, contender in chosen.items():
                    runs[label].append(_run(contender, folder, 24 if name == _SHAPE else 48))
                    print(label, runs[label][-1]["figures"], file=sys.stderr, flush=True)
            print(f"\n{name} on {len(_CORES)} cores of {ctx.host.cpu}, in tokens a second\n")
            _report(runs)


if __name__ == "__main__":
    try:
        main()
    except ForgeError as error:
        raise SystemExit(f"{error.message}\n{error.advice}") from error
