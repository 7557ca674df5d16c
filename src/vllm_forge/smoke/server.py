"""Start a plain `vllm serve`, in its default compiled mode, and put the client's checks to it."""

from __future__ import annotations

import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack

import requests

from vllm_forge import process
from vllm_forge.context import blame_host, explain
from vllm_forge.serving.endpoint import Endpoint
from vllm_forge.settings import flag
from vllm_forge.smoke import levels
from vllm_forge.smoke.client import LOGPROB_TOLERANCE, ReferenceProbe
from vllm_forge.smoke.environment import SCRIPTS
from vllm_forge.smoke.sandbox import ENGINE, TIMEOUT, Sandbox
from vllm_forge.wheels.checks import Check, failed

_IN_ONE_PROCESS = "with VLLM_ENABLE_V1_MULTIPROCESSING=0, since /dev/shm is too small for a worker"
_KNOWN_COMPILER = {"TORCHINDUCTOR_VEC_ISA_OK": "1"}
"""torch would first try the compiler on each instruction set of this CPU. Our GCC has them all."""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def compiler_variables(box: Sandbox) -> dict[str, str]:
    """torch's inductor compiles the model with CXX, and hashes its headers with `openssl`."""
    toolchain = box.shared.toolchain
    assert toolchain is not None
    (box.venv.bin / "openssl").symlink_to(toolchain.prefix / "bin/openssl")
    return {"CXX": str(toolchain.tool("g++"))}


def _is_healthy(endpoint: Endpoint) -> bool:
    try:
        return endpoint.request("../health", seconds=5).ok
    except requests.RequestException:
        return False


def _became_healthy(child: process.Child, endpoint: Endpoint) -> bool:
    deadline = time.monotonic() + TIMEOUT
    while not _is_healthy(endpoint):
        child.timed_out = time.monotonic() > deadline
        if child.timed_out or child.process.poll() is not None:
            return False
        time.sleep(0.1)
    return True


class Server(ExitStack):
    """It starts at once, so that other checks can run while it loads and compiles the model."""

    def __init__(
        self,
        box: Sandbox,
        small_shared_memory: bool,
        env: Mapping[str, str] | None = None,
        engine: Mapping[str, object] = ENGINE,
        inspects_ahead: bool = False,
    ) -> None:
        """Without `env`, the server gets our compiler.

        If it `inspects_ahead`, it has its own cache, so that `generate` inspects as vLLM does.
        """
        super().__init__()
        reference, port = box.reference, _free_port()
        options = {**engine, "host": "127.0.0.1", "port": port, "generation_config": "vllm"}
        if reference["chat_template"]:
            options["chat_template"] = reference["chat_template"]
        argv = [str(box.venv.bin / "vllm"), "serve", reference["model"]]
        argv += [f"{flag(name)}={value}" for name, value in options.items()]
        env, self._remark = box.env | dict(env or compiler_variables(box) | _KNOWN_COMPILER), None
        if small_shared_memory:
            env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            self._remark = _IN_ONE_PROCESS
        if inspects_ahead:
            env["VLLM_CACHE_ROOT"] = str(box.home / "server-cache")
        self._env, self._inspected = env, reference["model"] if inspects_ahead else None
        self._box, self._endpoint = box, Endpoint(f"http://127.0.0.1:{port}/v1", None)
        # Its lines join the run's log at its turn, or they would mix with those of other checks.
        self._log = process.Log(box.home / "server.log")
        self._child = self.enter_context(process.start(argv, self._log, env=env, cwd=box.home))

    def warm_caches(self) -> None:
        """Do a part of the server's work while it still imports. A failure is no fault."""
        self._box.run(SCRIPTS / "warm_caches.py", self._env, model=self._inspected)
        self._box.ctx.log.mark_recovered()

    def check(self, tolerance: float = LOGPROB_TOLERANCE) -> list[Check]:
        """This ends the server."""
        box, child, (health, *others) = self._box, self._child, levels.SERVE
        client = ReferenceProbe(self._endpoint, box.reference, tolerance)
        self._log.hand_over_to(box.ctx.log)
        with self:
            started = _became_healthy(child, self._endpoint)
            answers = [client.check(n.removeprefix("serve.")) for n in others] if started else []
        if started and child.stopped:
            if failed(answers):
                blame_host(child)
            passed = Check(name=health, status="passed", reason=self._remark)
            return box.with_model([passed, *answers])
        broken = Check(name=health, status="failed", reason=explain(child))
        return box.with_model([broken, *(answers or levels.not_run(others, f"{health} failed"))])
