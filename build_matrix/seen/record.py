"""Record a release's code as seen: `uv run build_matrix/seen/record.py X.Y.Z`.

First read each piece that `invoke lock` names as changed, and make sure that our step still does
all that the piece does. This script cannot judge that.

The compile steps are those of the release's own file, or else of the release before it. The
compiler checks each batch, and the parts of attention. A step that fails is given up.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import tomli_w

from vllm_forge import network, pipeline, settings
from vllm_forge.backends.cpu.compile import ninja, seen, step_check, steps
from vllm_forge.cli.terminal import Plain
from vllm_forge.commands.build import open_job
from vllm_forge.context import Context
from vllm_forge.sources import tree

CHECKED = (
    ({"target": "cpu-x86"}, ("_C_AVX2", "_C")),
    ({"target": "cpu-aarch64", "isa": "armv82-bf16-i8mm", "onednn": "none"}, ("_C_SVE256",)),
)
"""The least and the most demanding library of x86, and the most demanding one of Arm."""


def job_for(version: str, flags: dict[str, str]):
    given = {"vllm": version, "torch_index": "none", "smoke": "audit", **flags}
    return open_job(Context(settings.load(given), Plain()))


def problems(items: list[dict[str, str]], folder: Path) -> Iterator[tuple[str, str]]:
    """For the commands of one library: a file of each step that fails, and why."""
    ours = [Path(item["file"]) for item in items if "/steps/" in item["output"]]
    words = shlex.split(next(item["command"] for item in items if ".gch" in item["output"]))

    def compiler(level: str) -> Callable[[str], step_check.Meaning]:
        command = [*words[: words.index("-x")], *step_check.UNOPTIMISED, level]
        header = shutil.copy(words[words.index("-include") + 1], folder / f"pch{level}.h")
        subprocess.run([*command, "-xc++-header", header], check=True)
        return partial(step_check.meaning, [*command, "-include", header])

    parts = [path.read_text() for path in ours if steps.ATTENTION in str(path)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # Attention needs the optimiser to make constants of some arguments.
        of_file, of_part = pool.map(compiler, ("-O0", "-Og"))
        for why in step_check.shared_variables(list(pool.map(of_part, parts))):
            yield steps.ATTENTION, why
        for text in {path.read_text() for path in ours}.difference(parts):
            batch, *files = pool.map(of_file, [text, *text.splitlines()])
            for why in step_check.batch_problems(batch, files):
                yield text.split('"')[1], why


def failing_files(version: str) -> Iterator[str]:
    for flags, libraries in CHECKED:
        ctx, job = job_for(version, flags)
        wheel = pipeline.prepare(ctx, job).configure()
        items = json.loads(wheel.with_name(ninja.COMMANDS).read_bytes())
        built = {variant.module for variant in job.plan.variants}
        for library in sorted(built.intersection(libraries), reverse=True) or [
            "_C"
        ]:  # SVE came with 0.36.0
            print(f"checking {library} of {flags['target']}", flush=True)
            own = [item for item in items if f"/{library}.dir/" in item["output"]]
            with ctx.store.locked(Path(own[0]["directory"]).parent), ctx.store.scratch() as folder:
                for file, why in problems(own, folder):
                    print(f"The step of {file} is given up: {why}", flush=True)
                    yield file


def record(version: str) -> None:
    ctx, job = job_for(version, CHECKED[0][0])
    source = tree.unpacked(ctx, job.fetch()["vllm"])
    kernels, release = steps.Kernels(source), job.plan.release
    earlier = (step.files for step in seen.nearest(release).steps)
    groups = [kept for files in earlier if (kept := [f for f in files if f in kernels.sources])]
    table = {
        "schema_version": 1,
        "release": release.version,
        "openings": sorted({kernels.opening(file) for file in kernels.sources}),
        "code": {
            step: dict(sorted(pieces.items()))
            for step, pieces in seen.pieces(source, seen.replaced()).items()
        },
    }

    def write(failed: set[str]) -> None:
        rows = []
        for files in groups:
            if failed.isdisjoint(files) and (files[1:] or files == [steps.ATTENTION]):
                rows.append({"files": files, "fingerprint": kernels.fingerprint(files)})
            else:
                rows += [{"files": [file]} for file in files]
        text = tomli_w.dumps(table | {"steps": rows})
        (seen.FOLDER / f"{release.version}.toml").write_text(text, encoding="utf-8")

    failed = set(kernels.sources)  # unless the check comes to its end
    try:
        write(set())
        failed = set(failing_files(version)) if groups else set()
    finally:
        write(failed)


if __name__ == "__main__":
    with network.configured(settings.load({})):
        record(sys.argv[1])
