"""Compare each variant of a result with llama.cpp for the same instructions, in turns."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks import engines, llama_cpp
from benchmarks.engines import CORES, SCRIPTS, Engine
from benchmarks.wheel import cell
from vllm_forge import network, settings
from vllm_forge.backends.cpu import schema
from vllm_forge.backends.cpu.schema import Variant
from vllm_forge.cli.terminal import Plain
from vllm_forge.commands.compare import installed
from vllm_forge.context import Context
from vllm_forge.errors import ForgeError
from vllm_forge.smoke import environment
from vllm_forge.smoke.sandbox import Sandbox
from vllm_forge.wheels import manifest
from vllm_forge.wheels.artifact import open_artifact

_SHAPES = ("1b", "experts")
_USUAL = ("Prefill", "One stream", "16 streams")
_MEASURES = (*_USUAL, "16 sampled", "Long context", "Repeating")
_NGRAMS = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 2}
_OURS = {"16 bits": (16, 16), "int8": (8.5, 8.5), "int4": (4.5, 8.5)}
"""The bits of a weight in the layers, and in the output layer."""
_THEIRS: dict[str, dict[str, tuple[float, float]]] = {
    "16 bits": {"f16": (16, 16), "bf16": (16, 16)},
    "int8": {"q8_0": (8.5, 8.5)},
    "int4": {"q4_0": (4.5, 6.5625)},
}


def _made(python: Path, script: str, folder: Path, given: str | Path) -> Path:
    if not (done := folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "log").open("a") as log:
            argv = [python, SCRIPTS / script, given, folder]
            subprocess.run(argv, check=True, stdout=log, stderr=log)
        done.touch()
    return folder


def _bytes_of_a_step(model: Path, bits: tuple[float, float]) -> float:
    config = json.loads((model / "config.json").read_bytes())
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    attention = 2 * (heads + config["num_key_value_heads"]) * config.get("head_dim", hidden / heads)
    experts = config.get("num_experts_per_tok", 0) * config.get("moe_intermediate_size", 0)
    layer = attention + 3 * (experts or config["intermediate_size"])
    rows = config["num_hidden_layers"] * layer * bits[0] + config["vocab_size"] * bits[1]
    return float(rows * hidden / 8)


@dataclass(frozen=True)
class _Contest:
    given: argparse.Namespace
    boxes: dict[str, Sandbox]
    model: Path
    folder: Path
    bandwidth: float

    def _engines(self, variant: Variant, size: str) -> Iterator[tuple[str, Engine, float]]:
        model, log, quantize = self.model, self.folder / "log", None if size == "16 bits" else size
        read = _bytes_of_a_step(model, _OURS[size])
        for name, box in self.boxes.items():
            if name == "ours" or not quantize:
                yield name, engines.vllm(box, variant, model, log, quantization=quantize), read
        if "Repeating" in self.given.measures and not quantize:
            engine = engines.vllm(
                self.boxes["ours"], variant, model, log, speculative_config=_NGRAMS
            )
            yield "ours, n-grams", engine, read
        if self.given.prefix:
            more = [f"--quantize={quantize}"] if quantize else []
            yield "ours, HTTP", engines.server(self.given.prefix, variant, model, log, *more), read
        python = llama_cpp.provide(self.folder.with_name(f"llama.cpp-{variant.name}"), variant)
        files = _made(python, "make_gguf.py", self.folder / "gguf", model)
        for name, bits in _THEIRS[size].items():
            if (file := files / f"{name}.gguf").exists():
                engine = engines.llama_cpp(python, file, log)
                yield f"llama.cpp {name.upper()}", engine, _bytes_of_a_step(model, bits)

    def run(self, variant: Variant, size: str) -> None:
        """The first round is not counted. In it, the engines load, and fill their caches."""
        new, chosen = 32 if self.folder.name in _SHAPES else 64, list(self._engines(variant, size))
        cells: dict[str, list[str]] = {name: [] for name, _, _ in chosen}
        with ExitStack() as stack:
            asks = {name: stack.enter_context(engine) for name, engine, _ in chosen}
            for measure in self.given.measures:
                able = {
                    n: ask
                    for n, ask in asks.items()
                    if "llama" not in n or "sampled" not in measure
                }
                rounds = [
                    {name: ask(measure, seed, new) for name, ask in able.items()}
                    for seed in range(self.given.runs + 1)
                ][1:]
                for name, _, read in chosen:
                    speeds = [each[name]["speed"] for each in rounds if name in each]
                    text = cell(speeds) if speeds else ""
                    if measure == "One stream":
                        text += f", {statistics.median(speeds) * read / self.bandwidth:.0%}"
                    if measure == "One stream" and name == "other":
                        same = sum(r["ours"]["answer"] == r["other"]["answer"] for r in rounds)
                        text += f", the same tokens in {same} of {len(rounds)}"
                    cells[name].append(text)
            for name, ask in asks.items():
                peak = "" if "HTTP" in name else f"{ask('One stream', 0, 1)['peak']:,.0f}"
                print(f"| {variant.name}, {size}, {name} | {' | '.join(cells[name])} | {peak} |")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("folder", type=Path, help="keeps llama.cpp and the models between calls")
    parser.add_argument("--other", type=Path, help="a second result, such as one of --tuning off")
    parser.add_argument("--prefix", type=Path, help="the result's installation, to time `serve`")
    parser.add_argument("--models", nargs="+", default=_SHAPES, help="these, or a Llama on a hub")
    parser.add_argument("--sizes", nargs="+", default=list(_OURS), choices=_OURS)
    parser.add_argument("--measures", nargs="+", default=_USUAL, choices=_MEASURES)
    parser.add_argument("--runs", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    given = _arguments()
    ctx = Context(settings.load({"smoke": "kernels"}), Plain())
    held = {variant.name for variant in manifest.read(given.result).variants}
    variants = [
        each
        for each in schema.targets()["cpu-x86"].variants
        if each.name in held and set(each.cpu_flags) <= set(ctx.host.flags)
    ]
    with network.configured(ctx.settings), ExitStack() as stack:
        results = {"ours": given.result} | ({"other": given.other} if given.other else {})
        opened = {name: open_artifact(str(path)) for name, path in results.items()}
        boxes = {n: stack.enter_context(installed(ctx, each, each)) for n, each in opened.items()}
        python = boxes["ours"].venv.python
        bandwidth = float(subprocess.check_output([python, SCRIPTS / "bandwidth.py"]))
        print(f"{len(CORES)} cores of {ctx.host.cpu} read {bandwidth / 1e9:.1f} GB/s. Speeds are")
        print("tokens a second. One stream also has the share of that bandwidth that it reaches.")
        for name in given.models:
            folder = given.folder.resolve() / Path(name).name
            folder.mkdir(parents=True, exist_ok=True)
            if name in _SHAPES:
                model = _made(python, "make_model.py", folder / "bfloat16", name)
            else:
                model = environment.model_folder(ctx, boxes["ours"].shared, name)
            print(f"\n| {name} | {' | '.join(given.measures)} | Peak MiB |")
            print(f"|{' --- |' * (len(given.measures) + 2)}", flush=True)
            for variant in variants:
                for size in ["int4"] if name == "experts" else given.sizes:
                    _Contest(given, boxes, model, folder, bandwidth).run(variant, size)


if __name__ == "__main__":
    try:
        main()
    except ForgeError as error:
        raise SystemExit(f"{error.message}\n{error.advice}") from error
