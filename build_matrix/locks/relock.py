"""Choose the packages of a lock in this folder anew: `uv run build_matrix/locks/relock.py FILE...`.

A .toml lock is solved from its own `specs`, NAME-tools.txt from NAME-tools.in, and extras.txt
from the newest release's extras. `invoke lock` writes the runtime and Ascend ones.

The spec `NAME <0` keeps a package out. The Pythons keep out ICU, which sqlite3 would load: it needs
a newer libstdc++ than the host's, and torch's CPU build has loaded the host's by then.
"""

import sys
from pathlib import Path

import tomli_w

from vllm_forge import settings
from vllm_forge.backends.cpu import metadata
from vllm_forge.cli.terminal import Plain
from vllm_forge.commands.build import open_job
from vllm_forge.context import Context
from vllm_forge.envs import conda, extras, python, runtime, uv
from vllm_forge.matrix import catalog

TESTED_EXTRAS = ("audio", "bench")


def context(**flags: str) -> Context:
    return Context(settings.load({"torch_index": "none", "smoke": "audit", **flags}), Plain())


def relock(path: Path) -> str:
    if path.suffix == ".toml":
        return tomli_w.dumps(conda.solve(context(), catalog.conda_lock(path.stem)).model_dump())
    if path.stem.endswith("-tools"):
        # For the oldest Python, which needs the most.
        ctx, platform = context(python="3.10"), catalog.platforms()["x86_64"]
        oldest = python.provide(ctx, python.choose(ctx, ["3.10"]))
        wanted = path.with_suffix(".in").read_text(encoding="utf-8").split()
        rules = uv.Rules(excluded=["numpy"])  # the tests have to use that of vLLM's own lock
        return uv.resolve(ctx, wanted, oldest, runtime.uv_platform(platform), rules=rules)
    if path.stem == "extras":
        ctx = context(target="cpu-x86", isa="avx2")
        job, newest = open_job(ctx)[1], python.provide(ctx, python.choose(ctx, ["3.12"]))
        made = metadata.make(ctx, job.plan, job.patch(job.fetch())["vllm"], newest)
        path.write_text("", encoding="utf-8")  # or its pins would be preferred
        wanted = extras.choose(TESTED_EXTRAS, made.extras)
        return extras.lock(ctx, wanted, made.lock, newest, job.plan.platform)
    raise SystemExit(f"`invoke lock` writes {path}. Delete it first to renew it.")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        text = relock(Path(argument))
        Path(argument).write_text(text, encoding="utf-8")
