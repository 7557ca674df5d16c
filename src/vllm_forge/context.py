"""What one run of a task carries from stage to stage."""

from __future__ import annotations

import copy
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_forge import process
from vllm_forge.diagnose import first_error
from vllm_forge.errors import ForgeError, HostError, OutOfMemory, RequestError
from vllm_forge.host.cpu import probe
from vllm_forge.reporter import Reporter
from vllm_forge.settings import FILE_NAME, Settings
from vllm_forge.store import trim
from vllm_forge.store.cache import Store

_BREAKS_A_BUILD = re.compile(r"""[][;:%$<>}"\\|\n\r\ud800-\udfff]""")
"""In a path, these split a list, end a string, or start a variable of CMake, ninja or GCC."""


@dataclass(frozen=True)
class Failure:
    """What to raise when a child fails, unless its output shows that the host is to blame."""

    error: type[ForgeError]
    message: str
    advice: str


@dataclass
class Stage:
    summary: str = ""


class Context:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings = settings
        self.reporter = reporter
        self.host = probe()
        self.store = Store(settings.cache, reporter, offline=settings.offline)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        self.log = process.Log(settings.cache / trim.LOGS / name)
        self.timings: dict[str, float] = {}
        self.choices: dict[str, str] = {}
        self.preferred_lock = ""
        """If there is one, a new lock keeps its pins in place of the tested ones."""

    @property
    def settings(self) -> Settings:
        return self._settings

    def with_settings(self, settings: Settings | None = None, **changes: object) -> Context:
        """For a part of this run. It shares the cache and the log, and makes its own choices."""
        part = copy.copy(self)
        part._settings = (settings or self.settings).model_copy(update=changes)
        part.timings, part.choices = {}, {}
        return part

    @contextmanager
    def stage(self, name: str) -> Iterator[Stage]:
        stage, began = Stage(), time.monotonic()
        self.reporter.started(name)
        yield stage
        self.timings[name] = round(time.monotonic() - began, 1)
        self.reporter.finished(name, stage.summary, self.timings[name])

    def check_cache_path(self) -> None:
        advice = f"Choose another folder with VLLM_FORGE_CACHE, or with `cache` in {FILE_NAME}."
        check_build_path(self.store.root, "the cache", advice)

    def chose(self, option: str, value: object, why: str) -> None:
        """Say and record what an `auto` picked."""
        if option not in self.choices:
            self.choices[option] = str(value)
            self.reporter.note(f"{option}: {value} ({why})")

    def run(
        self,
        argv: process.Argv,
        failure: Failure,
        *,
        env: Mapping[str, str],
        cwd: Path | None = None,
        on_line: Callable[[str], None] | None = None,
    ) -> list[str]:
        """Run a child that has to succeed, and return the end of its output."""
        child = process.run(argv, self.log, env=env, cwd=cwd, on_line=on_line)
        if not child.ok:
            raise failure.error(f"{failure.message}\n{explain(child)}", failure.advice)
        return list(child.lines)


def check_build_path(path: Path, owner: str, advice: str) -> None:
    """Before a build with CMake and ninja, which would fail late and blame the source."""
    if found := _BREAKS_A_BUILD.search(str(path)):
        what = repr(found[0]) if found[0].isascii() else "a name that is not UTF-8"
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise RequestError(
            f"The path of {owner}, {shown}, has {what}, which the build tools cannot take.", advice
        )


def blame_host(child: process.Child) -> None:
    """Raise HostError if a child that went wrong shows that the machine is at fault."""
    finding = first_error(child.lines)
    if finding.rule and finding.rule.blames:
        error = OutOfMemory if finding.rule.blames == "memory" else HostError
        raise error(f"{finding.rule.cause}\n{finding.excerpt}", finding.rule.fix)
    if child.process.returncode == -signal.SIGKILL and not child.stopped:
        raise OutOfMemory(
            "A process was killed, which usually means that the machine ran out of memory.",
            "Free some memory, or raise the container's limit, and run again.",
        )


def explain(child: process.Child) -> str:
    """Why `child` failed, unless the host is to blame."""
    blame_host(child)
    excerpt = first_error(child.lines).excerpt
    if child.timed_out or child.process.returncode < 0 or not excerpt:
        return f"the process {child.ending}"
    return excerpt
