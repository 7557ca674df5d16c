"""How every task ends: its result or its error, as text or JSON, and the exit code."""

from __future__ import annotations

import errno
import importlib
import os
import platform
import re
import shutil
import signal
import sys
import traceback
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any, NoReturn

from vllm_forge import diagnose, network, settings
from vllm_forge.cli import github, render, streams, terminal
from vllm_forge.cli.tasks import TASKS
from vllm_forge.context import Context
from vllm_forge.diagnose import rules
from vllm_forge.errors import ForgeError, HostError, Interrupted
from vllm_forge.process import Log


def _names_a_cause(finding: dict[str, Any]) -> bool:
    """One kind can have rules of several levels, so the kind alone does not tell."""
    causes = (rule for rule in rules.load().rules if rule.level == "cause")
    return any(rule.kind == finding["kind"] and rule.cause in finding["cause"] for rule in causes)


def _findings(log: Log) -> list[dict[str, object]]:
    with suppress(OSError), log.path.open(encoding="utf-8", errors="replace") as file:
        file.seek(log.recovered_at)
        return [finding.describe() for finding in diagnose.scan(file)]
    return []


def fail(error: ForgeError, as_json: bool) -> NoReturn:
    cause, *details = error.message.splitlines()
    others = [check for check in error.report.get("checks", ()) if check["status"] != "failed"]
    lines = [*render.checks({"checks": others}), *render.host(error.report)]
    lines += [*render.differences(error.report), f"error: {cause}"]
    lines += [*(f"  {line}" for line in details), error.advice]
    for finding in error.report.get("findings", ())[:1]:
        if finding["fix"] != error.advice and _names_a_cause(finding):
            label = "" if finding["possibly"] else "Likely cause: "
            lines += [label + finding["cause"], finding["fix"]]
    if error.log:
        lines.append(f"Full log: {error.log}")
    print("\n".join(lines), file=sys.stderr)
    github.summarise(error.report, error.message)
    if as_json:
        described = {
            "kind": error.kind,
            "message": error.message,
            "advice": error.advice,
            "log": error.log and str(error.log),
        }
        streams.print_json(error.report | {"error": described})
    sys.exit(error.exit_code)


def _classify(error: BaseException) -> ForgeError:
    if isinstance(error, ForgeError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("Interrupted.", "Run the same command again to resume.")
    # copytree goes on after a failure, and then raises a list of them all as text.
    if isinstance(error, shutil.Error) and (first := re.search(r"\[Errno (\d+)\]", str(error))):
        error = OSError(int(first[1]), os.strerror(int(first[1])))
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some space" if full else "Correct that"
        return HostError(f"{error}.", f"{fix}, or move the cache with VLLM_FORGE_CACHE.")
    return ForgeError(
        f"vllm-forge itself failed: {type(error).__name__}: {error}",
        "Run again with --debug, and report that output.",
    )


def perform(task: str, options: dict[str, Any], *operands: object) -> None:
    """Run a task's command with its settings and `operands`.

    A command that goes on after its result is known yields that result. From then on, a request
    to stop is its normal end.
    """
    flags = {name: options[name] for name in options if name in settings.Settings.model_fields}
    if platform.system() != "Linux":
        fail(
            HostError("vllm-forge runs on Linux only.", "Use a container or WSL."), options["json"]
        )
    # A cancelled CI job or a closed terminal should stop our children just as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    ctx, as_json, as_text = None, options["json"], getattr(render, task)
    is_running = False

    def show(result: dict[str, Any]) -> None:
        if as_json:
            streams.print_json(result)
        else:
            streams.print_lines(as_text(result))

    try:
        chosen = settings.load(flags)
        plain = github.Folding if github.is_active() else terminal.Plain
        with network.configured(chosen), terminal.reporter(plain) as reporter:
            ctx = Context(chosen, reporter)
            module = importlib.import_module(f"vllm_forge.commands.{TASKS[task].module}")
            result = getattr(module, task)(ctx, *operands)
            if isinstance(result, Generator):
                with closing(result):
                    for early in result:
                        is_running = True
                        show(early)
                        as_json = False  # standard output has had its one document
                return
    except (Exception, KeyboardInterrupt) as raised:
        if is_running and isinstance(raised, KeyboardInterrupt):
            return
        if options["debug"]:
            traceback.print_exc()
        error = _classify(raised)
        if ctx and ctx.log.used:
            error.log = ctx.log.path
            if not isinstance(error, Interrupted):
                error.report.setdefault("findings", _findings(ctx.log))
        fail(error, as_json)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error
    github.summarise(result)
    show(result)
