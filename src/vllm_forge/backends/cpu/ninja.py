"""Run a command that runs ninja, with a bar for its steps."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure

_STEP = re.compile(r"\[(\d+)/(\d+)\] ")


def run(
    ctx: Context, argv: process.Argv, failure: Failure, env: Mapping[str, str], folder: Path
) -> None:
    with ctx.reporter.bar("compiling", "steps") as advance:

        def count(line: str) -> None:
            if step := _STEP.match(line):
                advance(int(step[1]), int(step[2]))

        ctx.run(argv, failure, env=env, cwd=folder, on_line=count)
