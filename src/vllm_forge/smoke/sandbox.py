"""A throwaway environment with the wheel in it, away from any source and the user's own caches."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_forge import process
from vllm_forge.context import Context, blame_host, explain
from vllm_forge.envs import uv
from vllm_forge.smoke import levels
from vllm_forge.smoke.bench import Bench, script
from vllm_forge.smoke.scripts.forge_report import MARK
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.wheel import Wheel

TIMEOUT = 1800
"""Seconds for one script, or for the server to start: long enough for a model under emulation."""

ENGINE = {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 256 << 20}
"""float32, because in fewer bits no two implementations agree token for token."""


@dataclass(frozen=True)
class Sandbox:
    ctx: Context
    bench: Bench
    venv: uv.Venv
    home: Path
    env: dict[str, str]

    @property
    def reference(self) -> Any:
        assert self.bench.reference is not None
        return json.loads(self.bench.reference.read_bytes())

    def run_checks(
        self,
        name: str,
        checks: Mapping[str, str],
        env: Mapping[str, str] | None = None,
        **arguments: object,
    ) -> list[Check]:
        """Run a script. `checks` maps the names that it reports, in order, to their full names."""
        reported: list[Check] = []

        def listen(line: str) -> None:
            if line.startswith(MARK):
                fields = json.loads(line.removeprefix(MARK))
                reported.append(Check(**fields | {"name": checks[fields["name"]]}))

        child = process.run(
            script(self.venv.python, name, **arguments),
            self.ctx.log,
            env=self.env | dict(env or {}),
            cwd=self.home,
            on_line=listen,
            timeout=TIMEOUT,
        )
        silent: Sequence[str] = list(checks.values())[len(reported) :]
        if any(check.status == "failed" for check in reported):
            blame_host(child)
        if silent and (not reported or reported[-1].status == "passed" or not child.ok):
            reported.append(Check(name=silent[0], status="failed", reason=explain(child)))
            silent = silent[1:]
        last = reported[-1]
        why = last.reason if last.status == "not_run" else f"{last.name} failed"
        return reported + levels.not_run(silent, why)


@contextmanager
def install(ctx: Context, bench: Bench, wheels: Sequence[Wheel]) -> Iterator[Sandbox]:
    # vLLM makes Unix sockets in TMPDIR, and their paths must stay under 108 bytes.
    with ctx.store.scratch() as home, tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        venv = bench.venv(ctx, home, [wheel.path for wheel in wheels])
        env = process.environment(path=[venv.bin, bench.dependencies.bin]) | {
            "HOME": str(home),
            "TMPDIR": str(home),
            "VLLM_RPC_BASE_PATH": sockets,
            "HF_HUB_OFFLINE": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        yield Sandbox(ctx, bench, venv, home, env)
