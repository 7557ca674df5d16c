"""Run CMake's builds, with a bar and with as many jobs as fit in memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_forge import process
from vllm_forge.backends import common
from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.compile import reuse
from vllm_forge.context import Context, Failure
from vllm_forge.envs import ccache
from vllm_forge.envs.toolchain import Toolchain
from vllm_forge.envs.uv import Venv
from vllm_forge.store.digest import tree_sha256
from vllm_forge.wheels import repair

COMMANDS = "compile_commands.json"
_STEP = re.compile(r"\[(\d+)/(\d+)\] ")


@dataclass(frozen=True)
class Builder:
    toolchain: Toolchain
    env: Mapping[str, str]
    jobs: int
    cache: ccache.Ccache | None

    @contextmanager
    def environment(self, ctx: Context) -> Iterator[dict[str, str]]:
        # ccache sees neither the compiler's own programs nor what paths are mapped to.
        rules = tree_sha256(recipe.FOLDER / "cmake")
        with (
            ctx.store.scratch() as temporary,
            ccache.variables(ctx, self.cache, f"{self.toolchain.prefix.name}-{rules}") as cached,
        ):
            yield {**self.env, **cached, "TMPDIR": str(temporary)}

    def run(
        self,
        ctx: Context,
        argv: process.Argv,
        failure: Failure,
        env: dict[str, str],
        folder: Path,
        on_line: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`argv` runs ninja, which gets a bar for its steps."""

        def attempt(jobs: int) -> None:
            with ctx.reporter.bar("compiling", "steps") as advance:

                def count(line: str) -> None:
                    on_line(line)
                    reuse.record(folder, line)
                    if step := _STEP.match(line):
                        advance(int(step[1]), int(step[2]))

                limit = {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs)}
                ctx.run(argv, failure, env=env | limit, cwd=folder, on_line=count)

        common.within_memory(ctx, self.jobs, attempt)


def prepare(ctx: Context, toolchain: Toolchain, tools: Venv) -> Builder:
    env = process.environment(path=[tools.bin]) | {
        "SOURCE_DATE_EPOCH": repair.EPOCH,
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # GCC runs faster with transparent huge pages
    }
    jobs = common.jobs(ctx, recipe.load().job_memory_mib)
    return Builder(toolchain, env, jobs, ccache.prepare(ctx))
