"""Start a plain `vllm serve`, in its default compiled mode, and put the client's checks to it."""

from __future__ import annotations

import socket
import time
from collections.abc import Mapping

import requests

from vllm_forge import process
from vllm_forge.context import blame_host, explain
from vllm_forge.serving.endpoint import Endpoint
from vllm_forge.settings import flag
from vllm_forge.smoke import levels
from vllm_forge.smoke.client import LOGPROB_TOLERANCE, ReferenceProbe
from vllm_forge.smoke.sandbox import ENGINE, TIMEOUT, Sandbox
from vllm_forge.wheels.checks import Check, failed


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
        time.sleep(0.5)
    return True


def check(
    box: Sandbox,
    small_shared_memory: bool,
    env: Mapping[str, str] | None = None,
    engine: Mapping[str, object] = ENGINE,
    tolerance: float = LOGPROB_TOLERANCE,
) -> list[Check]:
    """Without `env`, the server gets our compiler."""
    reference, port = box.reference, _free_port()
    options = {**engine, "host": "127.0.0.1", "port": port, "generation_config": "vllm"}
    if reference["chat_template"]:
        options["chat_template"] = reference["chat_template"]
    argv = [str(box.venv.bin / "vllm"), "serve", reference["model"]]
    argv += [f"{flag(name)}={value}" for name, value in options.items()]
    env, remark = box.env | dict(env or compiler_variables(box)), None
    if small_shared_memory:
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        remark = "with VLLM_ENABLE_V1_MULTIPROCESSING=0, since /dev/shm is too small for a worker"

    health, *others = levels.SERVE
    endpoint = Endpoint(f"http://127.0.0.1:{port}/v1", None)
    client = ReferenceProbe(endpoint, reference, tolerance)
    with process.start(argv, box.ctx.log, env=env, cwd=box.home) as child:
        started = _became_healthy(child, endpoint)
        answers = [client.check(name.removeprefix("serve.")) for name in others] if started else []
    if started and child.stopped:
        if failed(answers):
            blame_host(child)
        return box.with_model([Check(name=health, status="passed", reason=remark), *answers])
    broken = Check(name=health, status="failed", reason=explain(child))
    return box.with_model([broken, *(answers or levels.not_run(others, f"{health} failed"))])
