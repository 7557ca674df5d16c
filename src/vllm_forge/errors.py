"""One error class per exit code. Each error names its cause and the next step."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationError


class ForgeError(Exception):
    exit_code: ClassVar[int] = 1
    kind: ClassVar[str] = "internal"

    def __init__(self, message: str, advice: str, *, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.advice = advice
        self.report = report or {}
        """What the task had found when it stopped; `--json` prints it beside the error."""
        self.log: Path | None = None
        self.library: str | None = None
        """The one that could not be fetched or compiled."""


class RequestError(ForgeError):
    exit_code = 2
    kind = "request"


class HostError(ForgeError):
    exit_code = 3
    kind = "host"


class OutOfMemory(HostError):
    """Fewer jobs at once may fit."""


class DownloadError(ForgeError):
    exit_code = 4
    kind = "download"


class BuildError(ForgeError):
    exit_code = 5
    kind = "build"


class CheckError(ForgeError):
    exit_code = 6
    kind = "check"


class Interrupted(ForgeError):
    exit_code = 130
    kind = "interrupted"


def invalid_choice(what: str, value: object, choices: Iterable[str]) -> RequestError:
    return RequestError(f"{value!r} is not a valid {what}.", f"Choose from: {', '.join(choices)}.")


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(map(str, problem["loc"]))
    return f"{where}: {problem['msg']}" if where else problem["msg"]


def step_failed(step: str, why: str, *, own_source: bool) -> BuildError:
    """One of our steps did not find what it steers. `own_source` says that the user changed it."""
    advice = "vLLM has changed there. Build a release that `targets` lists, and report this."
    if own_source:
        advice = (
            "If your source or your patches changed that, undo the change. Otherwise check that "
            "--vllm names the release that your source starts from."
        )
    return BuildError(f"The vllm-forge step `{step}` did not take effect: {why}.", advice)
