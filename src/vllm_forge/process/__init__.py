"""Child processes: an argument list, an environment from an allow-list, and output in the log."""

from __future__ import annotations

import math
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from vllm_forge.process import reaper
from vllm_forge.redaction import redact
from vllm_forge.reporter import WAITS

Argv = Sequence[str | Path]

_ALWAYS = ("HOME", "TMPDIR")
_NETWORK = re.compile(
    r"(?i)(https?|all|no)_proxy|netrc|ssl_cert_(file|dir)|(requests|curl)_ca_bundle|git_ssl_cainfo"
    r"|git_http_low_speed_(limit|time)"
)
_KEPT_LINES = 5000
QUIET_SECONDS = 120.0
"""After this long without a line from a child, we say what we wait for."""
_POLL_SECONDS = 0.25
_STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


class Stopped(BaseException):
    """Like KeyboardInterrupt, it is no failure of the work that it ends."""


@contextmanager
def stopping_on(event: threading.Event) -> Iterator[None]:
    """Once another thread sets `event`, `run` in this block ends its child and raises Stopped."""
    token = _STOP.set(event)
    try:
        yield
    finally:
        _STOP.reset(token)


def search_path(first: Iterable[Path] = ()) -> str:
    """Our folders, then the user's, then the system's, where cmake and ninja expect `cat`."""
    return os.pathsep.join([*map(str, first), *os.get_exec_path(), os.defpath])


def environment(
    *, path: Iterable[Path] = (), network: bool = False, prefixes: tuple[str, ...] = ()
) -> dict[str, str]:
    """A child's environment. CFLAGS, PYTHONPATH, LD_PRELOAD and the like never get through."""
    allowed = {
        name: value
        for name, value in os.environ.items()
        if name in _ALWAYS or name.startswith(prefixes) or (network and _NETWORK.fullmatch(name))
    }
    return allowed | {"PATH": search_path(path), "LC_ALL": "C.UTF-8", "PYTHONNOUSERSITE": "1"}


def toolkit_environment(*, path: Iterable[Path] = (), network: bool = False) -> dict[str, str]:
    """For a child of our own interpreter, which must find its packages wherever we found them."""
    env = environment(path=path, network=network, prefixes=("PYTHON", "LD_LIBRARY_PATH"))
    del env["PYTHONNOUSERSITE"]
    return env


class Log:
    """The full record of one run. The file appears with its first line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.used = False
        self._lock = threading.Lock()
        self.recovered_at = 0
        """Its size when the last fault that the run got over was behind it."""

    def mark_recovered(self) -> None:
        self.recovered_at = self.path.stat().st_size if self.used else 0

    def write(self, line: str) -> None:
        with self._lock:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(redact(line) + "\n")
            self.used = True

    def hand_over_to(self, other: Log) -> None:
        """Its lines so far, and all later ones, go to the end of `other`."""
        with self._lock:
            if self.used and self.path != other.path:
                other.write(self.path.read_text(encoding="utf-8").removesuffix("\n"))
            self.path = other.path


@dataclass
class Child:
    """A process and the end of its output."""

    process: subprocess.Popen[str]
    lines: deque[str] = field(default_factory=lambda: deque(maxlen=_KEPT_LINES))
    heard_at: float = field(default_factory=time.monotonic)
    timed_out: bool = False
    stopped: bool = False
    """We ended it, rather than it or the system."""

    @property
    def ok(self) -> bool:
        return self.process.returncode == 0

    @property
    def ending(self) -> str:
        code = self.process.returncode
        if self.timed_out:
            return "did not finish in time"
        return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


@contextmanager
def _session(
    words: list[str], env: Mapping[str, str], cwd: Path | None
) -> Iterator[subprocess.Popen[str]]:
    """A process in a session of its own, which the reaper ends if we die before we can."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", reaper.__file__],
        env=toolkit_environment(),
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as watcher:
        assert watcher.stdin is not None
        leader = subprocess.Popen(
            words,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            umask=0o022,
        )
        try:
            watcher.stdin.write(b"%d" % leader.pid)
            yield leader
        finally:
            reaper.end(leader.pid)
            watcher.kill()
            leader.poll()


@contextmanager
def start(
    argv: Argv,
    log: Log,
    *,
    env: Mapping[str, str],
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
) -> Iterator[Child]:
    """Run `argv` for the length of the block. Neither it nor its children outlive the block."""
    words = [str(word) for word in argv]
    log.write(f"$ {shlex.join(words)}")

    def pump(child: Child) -> None:
        assert child.process.stdout is not None
        with child.process.stdout as output:
            for raw in output:
                line = redact(raw.rstrip("\n"))  # now, since an excerpt may cut a secret in two
                child.heard_at = time.monotonic()
                child.lines.append(line)
                with suppress(OSError):  # on a full disk the child must still be heard to its end
                    log.write(line)
                if on_line:
                    on_line(line)

    reader = None
    try:
        with _session(words, env, cwd) as process:
            child = Child(process)
            reader = threading.Thread(target=pump, args=[child], daemon=True)
            reader.start()
            try:
                yield child
            finally:
                child.stopped = process.poll() is None
    finally:
        if reader and reader.is_alive():
            reader.join(timeout=10)


def run(
    argv: Argv,
    log: Log,
    *,
    env: Mapping[str, str],
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
    timeout: float | None = None,
) -> Child:
    with start(argv, log, env=env, cwd=cwd, on_line=on_line) as child:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        stop, said_at = _STOP.get(), 0.0
        while not child.timed_out:
            if stop and stop.is_set():
                raise Stopped
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(min(_POLL_SECONDS, deadline - time.monotonic()))
                break
            child.timed_out = (now := time.monotonic()) >= deadline
            if now - max(child.heard_at, said_at) >= QUIET_SECONDS:
                name, quiet, said_at = Path(argv[0]).name, now - child.heard_at, now
                WAITS.warning(f"waiting for {name}, which has been silent for {quiet:.0f} seconds")
    return child
