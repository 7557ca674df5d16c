"""Forks that wait to become the processes that vLLM spawns, and so spare each its own import.

vLLM and multiprocessing do all that they always do. Only the new interpreter is left out, and only
if it would have come to the state that the spare is in. A spare is forked before vLLM's own start,
so it holds no thread, socket or plugin of its parent's.
"""

import ctypes
import fcntl
import json
import os
import re
import resource
import signal
import socket
import sys
from collections.abc import Collection, Mapping, Sequence
from multiprocessing import util
from pathlib import Path
from typing import Any, NoReturn

_READ_BY_PYTHON = re.compile(r"(VLLM|TORCHINDUCTOR|AITER)_\w+|NUMEXPR_MAX_THREADS|LOCAL_WORLD_SIZE")
"""Any other variable may be one that a library reads as it loads."""
_READ_BY_OPENMP = re.compile(r"KMP_\w+|OMP_NUM_THREADS")
_INHERITED = re.compile(r"(?m)^(?:Umask|[UG]id|Groups|SigBlk|Cap|NoNew|Seccomp|\w+_allowed).*")
_LIMITS = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
_HARD_PAUSE = 2
_MOST_FILES = 253


def _inherited() -> list[object]:
    status = Path("/proc/thread-self/status").read_text(encoding="latin-1")
    return [os.nice(0), *_INHERITED.findall(status)]


class Imported:
    """What an import has depended on. `read` are the variables that it has looked up."""

    def __init__(self, read: Collection[str]) -> None:
        self._read, self._env, self._inherited = read, dict(os.environ), _inherited()
        # Intel's OpenMP can start over. libgomp keeps the cores that it was given as it loaded.
        self._can_rebind = "libiomp5" in self._env.get("LD_PRELOAD", "")

    def _is_late(self, name: str) -> bool:
        if _READ_BY_OPENMP.fullmatch(name):
            return self._can_rebind
        return bool(_READ_BY_PYTHON.fullmatch(name)) and name not in self._read

    def obstacle(self) -> str | None:
        """Why a process that was started now would come to another state."""
        changed = {name for name, _ in self._env.items() ^ os.environ.items()}
        if names := sorted(name for name in changed if not self._is_late(name)):
            return f"it gets another {', '.join(names)}"
        return None if _inherited() == self._inherited else "it gets other cores or rights"

    def adopt(self, env: Mapping[str, str]) -> None:
        """Equal variables stay where they are, since setproctitle finds its way by the first."""
        for name in os.environ.keys() - env.keys():
            del os.environ[name]
        os.environ.update(env.items() - os.environ.items())
        if self._can_rebind:  # always: after a fork, it would bind threads that nobody asked it to
            openmp = ctypes.CDLL(None)
            openmp.omp_pause_resource_all(_HARD_PAUSE)
            openmp.omp_get_max_threads()  # binds this thread, by whose core vLLM picks its memory


def _become(line: socket.socket, imported: Imported, counts: Sequence[int]) -> NoReturn:
    first, files, *_ = socket.recv_fds(line, 1, _MOST_FILES)
    if not first:
        os._exit(0)
    with line, line.makefile("rb") as rest:
        order = json.loads(first + rest.read())
    # What was pickled for this process names the files by their numbers in the parent.
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(order["files"] + files) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(aside, order["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    keep(counts, imported, order["files"])
    imported.adopt(order["env"])
    for number in order["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    sys.argv[:] = ["-c", "--multiprocessing-fork"]
    exec(order["code"], {})
    sys.exit()


def keep(counts: Sequence[int], imported: Imported, own: Collection[int] = ()) -> None:
    """Fork `counts[0]` spares for this process's children. The rest of `counts` is for theirs.

    They close the files in `own`, or a parent would not notice that this process has died.
    """
    spares: list[tuple[int, socket.socket]] = []
    spawn = util.spawnv_passfds

    def start(path: Any, words: Any, passed: Sequence[int]) -> Any:
        if not spares or words[-1] != "--multiprocessing-fork":
            return spawn(path, words, passed)
        pid, line = spares.pop()
        is_plain = os.fsdecode(path) == sys.executable
        if why := imported.obstacle() if is_plain else "it is run by another program":
            print(f"A process of vLLM's imports it anew, because {why}.", flush=True)
            line.close()
            os.waitpid(pid, 0)
            return spawn(path, words, passed)
        for limit in _LIMITS:
            resource.prlimit(pid, limit, resource.getrlimit(limit))
        files = sorted({1, 2, *map(int, passed)})
        ignored = [n for n in signal.valid_signals() if signal.getsignal(n) is signal.SIG_IGN]
        told = {"code": words[-2], "env": dict(os.environ), "files": files, "ignored": ignored}
        order = json.dumps(told).encode()
        with line:
            socket.send_fds(line, [order[:1]], files)
            line.sendall(order[1:])
        return pid

    for _ in range(counts[0] if counts else 0):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            for line in (ours, *(line for _, line in spares)):
                line.close()
            for file in {*own} - {1, 2}:
                os.close(file)
            _become(theirs, imported, counts[1:])
        theirs.close()
        spares.append((pid, ours))
    util.spawnv_passfds = start  # type: ignore[assignment]
