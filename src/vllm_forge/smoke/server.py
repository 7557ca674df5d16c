"""Start a plain `vllm serve`, in its default compiled mode, and put the client's checks to it."""

from __future__ import annotations

import socket
import time

import requests

from vllm_forge import process
from vllm_forge.context import blame_host, explain
from vllm_forge.settings import flag
from vllm_forge.smoke import levels
from vllm_forge.smoke.client import Client
from vllm_forge.smoke.sandbox import ENGINE, TIMEOUT, Sandbox
from vllm_forge.smoke.scripts.forge_report import Mismatch
from vllm_forge.wheels.checks import Check


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def compiler_variables(box: Sandbox) -> dict[str, str]:
    """torch's inductor compiles the model with CXX, and hashes its headers with `openssl`."""
    toolchain = box.bench.toolchain
    assert toolchain is not None
    (box.venv.bin / "openssl").symlink_to(toolchain.prefix / "bin/openssl")
    return {"CXX": str(toolchain.tool("g++"))}


def _became_healthy(child: process.Child, client: Client) -> bool:
    deadline = time.monotonic() + TIMEOUT
    while not client.healthy():
        child.timed_out = time.monotonic() > deadline
        if child.timed_out or child.process.poll() is not None:
            return False
        time.sleep(0.5)
    return True


def _ask(client: Client, part: str) -> Check:
    try:
        getattr(client, part)()
    except Mismatch as error:
        return Check(name=f"serve.{part}", status="failed", reason=str(error))
    except (requests.RequestException, LookupError, TypeError, ValueError) as error:
        return Check(name=f"serve.{part}", status="failed", reason=f"no proper answer: {error!r}")
    return Check(name=f"serve.{part}", status="passed")


def check(box: Sandbox, small_shared_memory: bool) -> list[Check]:
    reference, port = box.reference, _free_port()
    options = ENGINE | {"host": "127.0.0.1", "port": port, "generation_config": "vllm"}
    if reference["chat_template"]:
        options["chat_template"] = reference["chat_template"]
    argv = [str(box.venv.bin / "vllm"), "serve", reference["model"]]
    argv += [f"{flag(name)}={value}" for name, value in options.items()]
    env, remark = box.env | compiler_variables(box), None
    if small_shared_memory:
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        remark = "with VLLM_ENABLE_V1_MULTIPROCESSING=0, since /dev/shm is too small for a worker"

    health, *others = levels.names("serve", ())
    client = Client(f"http://127.0.0.1:{port}", reference)
    with process.start(argv, box.ctx.log, env=env, cwd=box.home) as child:
        started = _became_healthy(child, client)
        answers = [_ask(client, part) for part in levels.SERVE[1:]] if started else []
    if not started:
        broken = Check(name=health, status="failed", reason=explain(child))
        return [broken, *levels.not_run(others, f"{health} failed")]
    if any(answer.status == "failed" for answer in answers):
        blame_host(child)
    return [Check(name=health, status="passed", reason=remark), *answers]
