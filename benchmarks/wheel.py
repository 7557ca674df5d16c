"""Compare single kernels of a result with another wheel's. `compare` does that for a model."""

from __future__ import annotations

import argparse
import json
import statistics
from contextlib import ExitStack
from pathlib import Path

from vllm_forge import network, settings
from vllm_forge.backends.cpu import schema
from vllm_forge.cli.terminal import Plain
from vllm_forge.commands.compare import installed
from vllm_forge.context import Context, Failure
from vllm_forge.envs import toolchain
from vllm_forge.errors import CheckError, ForgeError
from vllm_forge.wheels import manifest
from vllm_forge.wheels.artifact import open_artifact

_SCRIPTS = Path(__file__).with_name("scripts")


def compare(
    ctx: Context, script: str, ours: Path, theirs: Path, runs: int
) -> list[dict[str, list[float]]]:
    pair, record = [open_artifact(str(path)) for path in (ours, theirs)], manifest.read(ours)
    # Upstream's build needs its compiler's libstdc++, so both get it.
    platform = schema.targets()[record.target].platform
    libraries = toolchain.prepare(ctx, platform).libraries / "lib/libstdc++.so.6"
    env = {"LD_PRELOAD": str(libraries)} if script == "products" else {}
    figures: list[dict[str, list[float]]] = [{}, {}]
    with ExitStack() as stack:
        boxes = [stack.enter_context(installed(ctx, each, pair[0])) for each in pair]
        for run in range(runs):
            ctx.reporter.note(f"run {run + 1} of {runs}")
            for box, found in zip(boxes, figures, strict=True):
                argv = [box.venv.python, _SCRIPTS / f"{script}.py", box.home / "answer"]
                failure = Failure(CheckError, "A wheel did not run.", f"See {ctx.log.path}.")
                ctx.run(argv, failure, env=box.env | env, cwd=box.home)
                for name, value in json.loads((box.home / "answer").read_bytes()).items():
                    found.setdefault(name, []).append(value)
    return figures


def cell(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.wheel", description=__doc__)
    parser.add_argument("measure", choices=["products", "tiles"])
    parser.add_argument("result", type=Path)
    parser.add_argument("other", type=Path, help="the other wheel")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    ctx = Context(settings.load({}), Plain())
    try:
        with network.configured(ctx.settings):
            ours, theirs = compare(
                ctx, given.measure, given.result.resolve(), given.other.resolve(), given.runs
            )
    except ForgeError as error:
        raise SystemExit(f"{error.message}\n{error.advice}") from error
    print(f"{ctx.host.cpu}\n| Measure | Ours | Theirs | Ratio |\n| --- | --- | --- | --- |")
    for name, values in ours.items():
        ratio = statistics.median(values) / statistics.median(theirs[name])
        print(f"| {name} | {cell(values)} | {cell(theirs[name])} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
