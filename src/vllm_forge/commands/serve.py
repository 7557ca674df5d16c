"""`serve`: the installed vLLM, with the settings that `fit` finds."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_forge import backends, diagnose, process
from vllm_forge.backends.hosts import assess
from vllm_forge.context import Context, explain
from vllm_forge.errors import HostError, RequestError
from vllm_forge.installing import installation
from vllm_forge.installing.installation import Installation
from vllm_forge.serving import first_request, launch, sizing

_LISTENING = "Application startup complete"
_DIED = re.compile(r"(?i)(?:worker|engine ?core).* (?:died|exited) unexpectedly.*")


def _installed(ctx: Context) -> Installation:
    if not (found := installation.find(ctx.settings.prefix)):
        raise RequestError(
            f"Nothing is installed in {ctx.settings.prefix}.",
            "Run `install PATH` first, or name its --prefix.",
        )
    installation.check_system(ctx, found.record)
    backends.for_result(found.record).check_hardware(ctx, found.record)
    return found


def _check_address(ctx: Context, host: str, port: int, given: Namespace) -> None:
    """Now, and not after minutes of loading."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((str(address[0]), port), family=family).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise HostError(
            f"Cannot listen on {host}, port {port}: {error}.", "Choose another --port or --host."
        ) from error
    key = ctx.settings.api_key or given.api_key or os.environ.get("VLLM_API_KEY")
    if key and any(word.startswith("--grpc") for word in given.others):
        raise RequestError(
            "vLLM's gRPC server does not ask for the API key.", "Leave out --grpc, or the key."
        )
    if not key and not ipaddress.ip_address(address[0]).is_loopback:
        ctx.reporter.warn(f"anyone who reaches {host} can use this server; set VLLM_API_KEY")


def _stopped(child: process.Child, what: str) -> HostError:
    cause = diagnose.first_error(child.lines)
    return HostError(
        f"{what}\n{explain(child)}" if cause.rule or not child.stopped else what,
        cause.rule.fix if cause.rule else "Its output is above.",
        report={"findings": [cause.describe()] if cause.rule else []},
    )


def _stopped_by_itself(child: process.Child) -> HostError:
    died = next(filter(None, map(_DIED.search, child.lines)), None)
    rule = diagnose.first_error(child.lines).rule
    if died and not (rule and rule.level == "cause"):
        return HostError(
            f"vLLM stopped, because one of its processes died.\n{died[0]}",
            "If the system killed it for lack of memory, `dmesg` or the container's status says "
            "so. Then lower --context, or give the server more memory.",
        )
    return _stopped(child, "vLLM stopped, although `serve` was not asked to stop.")


def serve(ctx: Context, name: str, further: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields once the server has answered a request, and fails if the server then ends."""
    given, installed = launch.theirs(further), _installed(ctx)
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise RequestError(
            "`serve` cannot guard the routes of vLLM's Rust front end.",
            "Unset VLLM_USE_RUST_FRONTEND, or run `vllm serve` yourself.",
        )
    host, port = given.host or ctx.settings.host, given.port or ctx.settings.port
    if not given.uds:
        _check_address(ctx, host, port, given)
    judged = assess(ctx, name, installed, further)
    if judged.support.runs is False:
        raise HostError(
            judged.support.reason or "", judged.support.advice, report={"fit": judged.verdict}
        )
    sized = sizing.decide(judged, given)
    served = (given.served_model_name or [name])[0]
    options = {"host": host, "port": port, "served_model_name": served} | sized.options
    ours = [*launch.unless_given(options, given), launch.KEY_GUARD]
    env = launch.environment(ctx, installed)
    if not launch.compiles(ctx, given, judged.machine):
        ours += [] if given.enforce_eager else ["--enforce-eager"]
        # Even then, vLLM compiles parts of its sampler when a request first needs them.
        # With TORCH_COMPILE_DISABLE, those parts would raise an error.
        env.setdefault("TORCHDYNAMO_DISABLE", "1")
    env = backends.for_result(installed.record).server_environment(
        ctx, installed.venv, sized.placement, env
    )
    argv = [str(installed.venv.bin / "vllm"), "serve", judged.place.for_vllm(ctx), *ours]
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    url = f"{'https' if given.ssl_certfile else 'http'}://{shown}:{port}/v1"
    listening, failure = threading.Event(), None

    def relay(line: str) -> None:
        print(line, file=sys.stderr, flush=True)
        if _LISTENING in line:
            listening.set()

    # No log of ours: a server's would grow without end, and `further` may hold a key.
    nowhere = process.Log(Path(os.devnull))
    if given.dtype == "auto":  # vLLM would choose by other rules than those that sized the memory
        further = [*further, f"--dtype={sized.options['dtype']}"]
    with process.start([*argv, *further], nowhere, env=env, on_line=relay) as child:
        while not listening.wait(0.2) and child.process.poll() is None:
            pass
        if listening.is_set():
            judged.check_download()
            key = (given.api_key or [env.get("VLLM_API_KEY")])[0]
            failure = first_request.send(ctx, url, key, given, served, sized.kind)
            if not failure:
                found = sized.fit and sized.fit.describe() | judged.verdict
                yield {
                    "url": url,
                    "model": served,
                    "kind": sized.kind,
                    "command": argv,
                    "fit": found,
                }
        if not failure:
            child.process.wait()
    if failure:
        raise _stopped(child, f"vLLM started, but did not answer its first request: {failure}")
    if listening.is_set():  # vLLM exits with 0 after one of its workers has died
        raise _stopped_by_itself(child)
    if not child.ok:
        raise _stopped(child, "vLLM stopped.")
