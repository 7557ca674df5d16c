"""Compare a result's speed with another wheel of its release: medians of alternating runs."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from vllm_forge import network, settings
from vllm_forge.backends.cpu import schema
from vllm_forge.backends.cpu.checks import running
from vllm_forge.backends.cpu.checks.audit import held_variants
from vllm_forge.cli.terminal import Plain
from vllm_forge.context import Context, Failure
from vllm_forge.envs import python, toolchain
from vllm_forge.errors import CheckError, ForgeError
from vllm_forge.smoke import environment, sandbox
from vllm_forge.smoke.sandbox import Sandbox
from vllm_forge.wheels import manifest, result
from vllm_forge.wheels.wheel import open_wheel

_SCRIPTS = Path(__file__).with_name("scripts")


def sandboxes(ctx: Context, stack: ExitStack, ours: Path, files: Sequence[Path]) -> list[Sandbox]:
    """All wheels run on the locked dependencies of the result `ours`, so only the wheel differs."""
    record = manifest.read(ours)
    target = schema.targets()[record.target]
    interpreter = python.provide(ctx, python.choose(ctx, [record.requires.python]))
    wheels = [open_wheel(file) for file in files]
    lock = (ours / result.LOCK_NAME).read_text(encoding="utf-8")
    scope = running.scope(ctx, target.platform, held_variants(wheels[0], target))
    shared = environment.prepare(ctx, target.platform, scope, interpreter, lock)
    assert shared is not None
    return [stack.enter_context(sandbox.install(ctx, shared, [wheel])) for wheel in wheels]


def compare(
    ctx: Context, script: str, ours: Path, theirs: Path, runs: int
) -> list[dict[str, list[float]]]:
    record, name = manifest.read(ours), ctx.settings.model
    # Upstream's build needs its compiler's libstdc++, so both get it.
    platform = schema.targets()[record.target].platform
    libraries = toolchain.prepare(ctx, platform).libraries / "lib/libstdc++.so.6"
    env = {"LD_PRELOAD": str(libraries)} if script == "products" else {}
    figures: list[dict[str, list[float]]] = [{}, {}]
    with ExitStack() as stack:
        boxes = sandboxes(ctx, stack, ours, [ours / record.wheels[0].file, theirs])
        model = [environment.model_folder(ctx, boxes[0].shared, name)] if name else []
        for run in range(runs):
            ctx.reporter.note(f"run {run + 1} of {runs}")
            for box, found in zip(boxes, figures, strict=True):
                argv = [box.venv.python, _SCRIPTS / f"{script}.py", box.home / "answer", *model]
                failure = Failure(CheckError, "A wheel did not run.", f"See {ctx.log.path}.")
                ctx.run(argv, failure, env=box.env | env, cwd=box.home)
                for name, value in json.loads((box.home / "answer").read_bytes()).items():
                    found.setdefault(name, []).append(value)
    return figures


def cell(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.wheel", description=__doc__)
    parser.add_argument("measure", choices=["products", "tiles", "tokens"])
    parser.add_argument("result", type=Path)
    parser.add_argument("other", type=Path, help="the other wheel")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    flags = {"smoke": "kernels", "model": given.model if given.measure == "tokens" else None}
    ctx = Context(settings.load(flags), Plain())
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
