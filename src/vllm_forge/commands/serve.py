"""`serve`: the installed vLLM, with the settings that `fit` finds."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vllm_forge import backends, diagnose, process
from vllm_forge.backends.hosts import assess, machine
from vllm_forge.context import Context, explain
from vllm_forge.errors import HostError, RequestError
from vllm_forge.installing import installation
from vllm_forge.installing.installation import Installation
from vllm_forge.models.assessment import Assessment
from vllm_forge.models.placement import Placement
from vllm_forge.serving import first_request, launch, sizing
from vllm_forge.serving.stages import Output
from vllm_forge.serving.starter import Starter

_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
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


def _size(judged: Assessment, given: Namespace) -> sizing.Sized:
    if judged.support.runs is False:
        raise HostError(
            judged.support.reason or "", judged.support.advice, report={"fit": judged.verdict}
        )
    return sizing.decide(judged, given)


def _spares(placed: Placement, given: Namespace, env: Mapping[str, str]) -> list[int]:
    """One engine, and its workers. Replicas have further processes, in an order of vLLM's own."""
    if (given.data_parallel_size or 1) > 1:
        return []
    is_in_engine = len(placed.nodes) == 1 and env.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0"
    return [1, 0 if is_in_engine else len(placed.nodes)]


def _url(host: str, port: int, given: Namespace) -> str:
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    return f"{'https' if given.ssl_certfile else 'http'}://{shown}:{port}/v1"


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
    here, backend = machine(ctx, installed.record), backends.for_result(installed.record)
    env, eager = launch.environment(ctx, installed), []
    if not launch.compiles(ctx, given, here):
        eager = [] if given.enforce_eager else ["--enforce-eager"]
        # Even then, vLLM compiles parts of its sampler when a request first needs them.
        # With TORCH_COMPILE_DISABLE, those parts would raise an error.
        env.setdefault("TORCHDYNAMO_DISABLE", "1")
    environment = partial(backend.server_environment, ctx, installed.venv, env=env)
    # A device's driver does not survive a fork.
    may_fork = not (here.has_own_memory or _START_METHOD in env)
    output, failure = Output(), None
    with Starter(ctx.reporter, installed.venv.python, may_fork) as starter:
        if may_fork:
            starter.begin(environment(None))
        judged = assess(ctx, name, installed, further)
        assert judged.vllm
        judged.vllm = replace(
            judged.vllm, ran=lambda script, seconds: starter.ran(script, environment(None), seconds)
        )
        with ctx.stage("fit"):
            sized = _size(judged, given)
        served = (given.served_model_name or [name])[0]
        options = {"host": host, "port": port, "served_model_name": served} | sized.options
        argv = [str(installed.venv.bin / "vllm"), "serve", judged.place.for_vllm(ctx)]
        argv += [*launch.unless_given(options, given), launch.KEY_GUARD, *eager]
        # With "auto", vLLM would choose by other rules than those that sized the memory.
        dtype = [f"--dtype={sized.options['dtype']}"] if given.dtype == "auto" else []
        env = environment(sized.placement)
        spares = _spares(sized.placement, given, env)
        start = partial(starter.serve, [*argv, *further, *dtype], env, spares, output.relay)
        child, url = output.follow(ctx.reporter, start), _url(host, port, given)
        if output.is_listening:
            version, began = installed.record.version, time.monotonic()
            ctx.reporter.started("reply")
            judged.check_download()
            key = (given.api_key or [env.get("VLLM_API_KEY")])[0]
            if not (failure := first_request.send(ctx, url, key, given, served, sized.kind)):
                ctx.reporter.finished("reply", f"from vLLM {version}", time.monotonic() - began)
                output.ready()
                yield {
                    "url": url,
                    "model": served,
                    "kind": sized.kind,
                    "version": version,
                    "command": argv,
                    "fit": sized.fit and sized.fit.describe() | judged.verdict,
                }
        if not failure:
            child.process.wait()
    output.failed()
    if failure:
        raise _stopped(child, f"vLLM started, but did not answer its first request: {failure}")
    if output.is_listening:  # vLLM exits with 0 after one of its workers has died
        raise _stopped_by_itself(child)
    if not child.ok:
        raise _stopped(child, "vLLM stopped.")
