"""Time upstream's build and ours on this machine, and compare our wheels' bytes."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import simulation, upstream
from benchmarks.meter import measure
from vllm_forge import network, settings
from vllm_forge.backends.cpu import request
from vllm_forge.backends.cpu.job import CpuJob
from vllm_forge.cli.terminal import Plain, duration
from vllm_forge.context import Context
from vllm_forge.host import resources
from vllm_forge.store.digest import file_sha256

_CORES = (8, 16, 64)
_EDIT = """\
--- a/csrc/cpu/activation.cpp
+++ b/csrc/cpu/activation.cpp
@@ -1 +1,2 @@
+extern "C" int edited_kernel() { return 1; }
 #include "cpu_types.hpp"
"""


@dataclass(frozen=True)
class Case:
    cache: str
    """The first case to name a cache finds it with its tools installed, and nothing else."""
    options: tuple[str, ...] = ()
    shared: bool = False
    """With the compile cache."""
    elsewhere: bool = False
    """As on another machine: in another time zone, with another umask."""


CASES = {
    "cold": Case("first"),
    "unchanged": Case("first"),
    "edited": Case("first", ("--patch", "edit.patch")),
    "filling": Case("one/machine", shared=True),
    "shared": Case("another/machine", shared=True),
    "cold-avx2": Case("avx2", ("--isa", "avx2")),
    "elsewhere": Case("with a space", ("--isa", "avx2", "--jobs", "3"), elsewhere=True),
    "cold-stock": Case("stock", ("--tuning", "off")),
    "cold-avx2-stock": Case("avx2-stock", ("--isa", "avx2", "--tuning", "off")),
}


def _ours(ctx: Context, folder: Path, name: str, store: str | None, jobs: int) -> dict[str, Any]:
    case, log = CASES[name], folder / f"{name}.log"
    cache, out = folder / "caches" / case.cache, folder / "dist" / name
    env = os.environ | {
        "VLLM_FORGE_CACHE": str(cache),
        "VLLM_FORGE_COMPILE_CACHE": (store or "") if case.shared else "",
        "VLLM_FORGE_JOBS": str(jobs),
        "VLLM_FORGE_SMOKE": "audit",
        "VLLM_FORGE_TARGET": "cpu-x86",
        "VLLM_FORGE_VLLM": ctx.settings.vllm or "",
    }
    toolkit = [sys.executable, "-m", "vllm_forge"]
    if name == next(first for first, other in CASES.items() if other.cache == case.cache):
        shutil.rmtree(cache, ignore_errors=True)
        cache.mkdir(parents=True)
        for downloads in ("downloads", "uv"):
            (cache / downloads).symlink_to(ctx.store.root / downloads)
        measure([*toolkit, "env"], log, env, folder)
        for timed in ("unpacked", "sources", "digests", "metadata", "steps"):
            shutil.rmtree(cache / timed, ignore_errors=True)
    argv = [*toolkit, "build", *case.options, "--out", str(out)]
    if case.elsewhere:
        argv = ["sh", "-c", 'umask 077 && TZ=XYZ-13:45 exec "$@"', "sh", *argv]
    shutil.rmtree(out, ignore_errors=True)
    reading = measure(argv, log, env, folder)
    (wheel,) = out.glob("*/*/*.whl")
    stages = json.loads(wheel.with_name("manifest.json").read_bytes())["timings"]
    row = asdict(reading) | {"sha256": file_sha256(wheel), "stages": stages}
    if name.startswith("cold"):
        ninja, build = next(cache.glob("venvs/*/bin/ninja")), next(cache.glob("builds/*/build"))
        row["steps"] = simulation.read(ninja, build)
    return row


def _simulated(results: dict[str, Any]) -> Iterator[str]:
    """What a build does before and after ninja counts with its real time."""
    yield f"| Build | Longest step | {' | '.join(f'{n} cores' for n in _CORES)} |"
    yield "| --- | --- |" + " --- |" * len(_CORES)
    for name, row in results.items():
        if steps := row.get("steps"):
            times = [step["seconds"] for step in steps.values()]
            rest = row["seconds"] - simulation.measured(steps)
            cells = [duration(rest + simulation.seconds_on(count, steps)) for count in _CORES]
            yield f"| {name} | {max(times) / sum(times):.1%} | {' | '.join(cells)} |"


def _table(results: dict[str, Any]) -> Iterator[str]:
    yield "| Build | Time | Faster by | Largest process | Toolkit | sha256 |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for name, row in results.items():
        base = results.get("upstream", {}).get("seconds")
        cells = [name, duration(row["seconds"]), f"{base / row['seconds']:.1f}x" if base else ""]
        cells += [f"{row['largest_mib']} MiB", f"{row['own_mib']} MiB", row.get("sha256", "")[:12]]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.build", description=__doc__)
    parser.add_argument("folder", type=Path, help="for about 25 GB; its results are kept")
    parser.add_argument("--onednn", type=Path, help="oneDNN's source, or upstream clones it")
    parser.add_argument("--store", help="an empty compile cache; default: a folder")
    parser.add_argument("--only", nargs="+", choices=["upstream", *CASES], help="run these again")
    given = parser.parse_args()
    folder, jobs = given.folder.resolve(), resources.cores()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "edit.patch").write_text(_EDIT, encoding="utf-8")
    ctx = Context(settings.load({"target": "cpu-x86", "smoke": "audit"}), Plain())
    record = folder / "build.json"
    results = json.loads(record.read_bytes()) if record.exists() else {}
    with network.configured(ctx.settings):
        job = CpuJob(ctx, request.from_settings(ctx.settings, ctx.host))
        job.environment(job.patch(job.fetch()))  # every download
        for name in given.only or [name for name in ("upstream", *CASES) if name not in results]:
            ctx.reporter.note(f"timing {name}")
            if name == "upstream":
                source = given.onednn and given.onednn.resolve()
                results[name] = upstream.build(ctx, job, folder / name, source, jobs)
            else:
                results[name] = _ours(ctx, folder, name, given.store or str(folder / "store"), jobs)
            record.write_text(json.dumps(results, indent=2), encoding="utf-8")
    print(f"{ctx.host.cpu}, {jobs} cores", *_table(results), "", *_simulated(results), sep="\n")


if __name__ == "__main__":
    main()
