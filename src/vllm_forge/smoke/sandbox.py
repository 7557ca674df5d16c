"""A throwaway environment with the wheel in it, away from any source and the user's own caches."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_forge import process
from vllm_forge.context import Context, blame_host, explain
from vllm_forge.envs import uv
from vllm_forge.host import resources
from vllm_forge.smoke import levels
from vllm_forge.smoke.environment import SCRIPTS, SHARES_CORES, CheckEnvironment, script
from vllm_forge.smoke.scripts.forge_report import MARK
from vllm_forge.wheels.checks import Check, failed
from vllm_forge.wheels.wheel import Wheel

TIMEOUT = 1800
"""Seconds for one script, or for the server to start: long enough for a model under emulation."""

ENGINE = {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 256 << 20}
"""float32, because in fewer bits no two implementations agree token for token."""

RARE_COLLECTION = "FORGE_RARE_COLLECTION"
"""While it is set, Python looks for garbage seldom. That takes a fifth of an import otherwise."""
_COLLECT_RARELY = (
    f"import atexit, gc, os; os.environ.get({RARE_COLLECTION!r}) and "
    "(gc.set_threshold(100_000), atexit.register(gc.freeze))\n"
)


def fork_count() -> int:
    """How many cases a script may run at once. One takes up to 3 GiB."""
    return max(1, min(resources.cores(), resources.free_memory() // (3 * resources.GIB), 8))


@dataclass(frozen=True)
class Sandbox:
    ctx: Context
    shared: CheckEnvironment
    venv: uv.Venv
    home: Path
    env: dict[str, str]

    @property
    def reference(self) -> Any:
        assert self.shared.reference is not None
        return json.loads(self.shared.reference.read_bytes())

    def with_model(self, done: Sequence[Check]) -> list[Check]:
        """A pass with one model must not hide a failure with another."""
        return [check.model_copy(update={"model": self.ctx.settings.model}) for check in done]

    def check_generation(
        self, name: str, env: Mapping[str, str], **arguments: object
    ) -> list[Check]:
        """In one process, which needs no /dev/shm and stays inside an emulator."""
        env = {**env, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        path, names = SCRIPTS / "check_generate.py", {"generate": name}
        return self.with_model(
            self.run_checks(path, names, env, reference=self.reference, **arguments)
        )

    def run(
        self,
        path: Path,
        env: Mapping[str, str] | None = None,
        *,
        cwd: Path | None = None,
        on_line: Callable[[str], None] | None = None,
        timeout: float | None = TIMEOUT,
        **arguments: Any,
    ) -> process.Child:
        return process.run(
            script(self.venv.python, path, **arguments),
            self.ctx.log,
            env=self.env | dict(env or {}),
            cwd=cwd or self.home,
            on_line=on_line,
            timeout=timeout,
        )

    def run_checks(
        self,
        path: Path,
        checks: Mapping[str, str],
        env: Mapping[str, str] | None = None,
        **arguments: Any,
    ) -> list[Check]:
        """Run a script. `checks` maps the names that it reports, in order, to their full names."""
        reported: list[Check] = []

        def listen(line: str) -> None:
            if line.startswith(MARK):
                fields = json.loads(line.removeprefix(MARK))
                reported.append(Check(**fields | {"name": checks[fields["name"]]}))

        child = self.run(path, {**SHARES_CORES, **(env or {})}, on_line=listen, **arguments)
        silent: Sequence[str] = list(checks.values())[len(reported) :]
        if failed(reported):
            blame_host(child)
        if silent and (not reported or reported[-1].status == "passed" or not child.ok):
            reported.append(Check(name=silent[0], status="failed", reason=explain(child)))
            silent = silent[1:]
        elif not child.ok and not failed(reported):  # it had damaged its memory, or it hung
            reason = f"after it had reported, {explain(child)}"
            reported[-1] = Check(name=reported[-1].name, status="failed", reason=reason)
        last = reported[-1]
        why = last.reason if last.status == "not_run" else f"{last.name} failed"
        return reported + levels.not_run(silent, why)


@contextmanager
def install(ctx: Context, shared: CheckEnvironment, wheels: Sequence[Wheel]) -> Iterator[Sandbox]:
    # vLLM makes Unix sockets in TMPDIR, and their paths must stay under 108 bytes.
    with ctx.store.scratch() as home, tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        venv = shared.venv(ctx, home, [wheel.path for wheel in wheels])
        (venv.site_packages / "collection.pth").write_text(_COLLECT_RARELY, encoding="ascii")
        env = process.environment(path=[venv.bin, shared.dependencies.bin]) | {
            RARE_COLLECTION: "1",
            "HOME": str(home),
            "TMPDIR": str(home),
            "VLLM_RPC_BASE_PATH": sockets,
            "HF_HUB_OFFLINE": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        yield Sandbox(ctx, shared, venv, home, env)
