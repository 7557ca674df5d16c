"""Start the installed vLLM with one import. recipes/server/forge_start.py is the other end."""

from __future__ import annotations

import json
import os
import queue
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from vllm_forge import data, process
from vllm_forge.reporter import Reporter

_SCRIPT = data.RECIPES / "server/forge_start.py"
_MARK = "@start "
_NOWHERE = process.Log(Path(os.devnull))
"""A server's log would grow without end, and its options may hold a key."""


class _Importer(ExitStack):
    def __init__(self, python: Path, env: Mapping[str, str]) -> None:
        super().__init__()
        self.env, self.cores = env, os.sched_getaffinity(0)
        self.on_line: Callable[[str], None] = lambda _: None
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.refusal: str | None = None
        with ExitStack() as stack:
            self._folder = tempfile.TemporaryDirectory()
            os.mkfifo(pipe := Path(stack.enter_context(self._folder), "orders"))
            self._orders = stack.enter_context(os.fdopen(os.open(pipe, os.O_RDWR), "w"))
            self.child = stack.enter_context(
                process.start([python, _SCRIPT, pipe], _NOWHERE, env=env, on_line=self._hear)
            )
            self.push(stack.pop_all())
        self._is_importing = True

    def wait(self) -> None:
        if self._is_importing:
            self._is_importing = False
            self._answer()
            self._folder.cleanup()

    def _hear(self, line: str) -> None:
        if line.startswith(_MARK):
            self._answers.put(json.loads(line.removeprefix(_MARK)))
        else:
            self.on_line(line)

    def _answer(self) -> bool:
        while True:
            is_over = self.child.process.poll() is not None
            with suppress(queue.Empty):
                answer = self._answers.get(timeout=0.2)
                self.refusal = answer.get("refusal")
                return bool(answer.get("ok"))
            if is_over:
                self.refusal = f"the process that imported it {self.child.ending}"
                return False

    def order(self, **order: object) -> bool:
        if self.refusal:
            return False
        print(json.dumps(order, default=str), file=self._orders, flush=True)
        return self._answer()

    def suits(self, env: Mapping[str, str]) -> bool:
        """Libraries count their threads as they load. The other end judges vLLM's variables."""
        changed = {name for name, _ in self.env.items() ^ env.items()}
        is_same = all(name.startswith("VLLM_") and name in env for name in changed)
        return is_same and self.cores == os.sched_getaffinity(0)


class Starter(ExitStack):
    """No process of it outlives its block. Unless it `may_fork`, vLLM starts in its own way."""

    def __init__(self, reporter: Reporter, python: Path, may_fork: bool) -> None:
        super().__init__()
        self._reporter, self._python, self._may_fork = reporter, python, may_fork
        self._importer: _Importer | None = None

    def begin(self, env: Mapping[str, str]) -> None:
        """Import meanwhile, in the hope that the server gets much the same `env`."""
        self._importer = self.enter_context(_Importer(self._python, env))

    def _imported(self, env: Mapping[str, str]) -> _Importer:
        if self._importer and not (self._importer.refusal or self._importer.suits(env)):
            self._importer.close()
            self._importer = None
        self._importer = self._importer or self.enter_context(_Importer(self._python, env))
        self._importer.wait()
        return self._importer

    def ran(self, script: process.Argv, env: Mapping[str, str], seconds: int) -> bool:
        """Whether a fork has run the script to a good end. Its output is dropped."""
        return self._may_fork and self._imported(env).order(argv=script, seconds=seconds)

    def serve(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        spares: Sequence[int],
        on_line: Callable[[str], None],
    ) -> process.Child:
        """`spares` counts the processes that the server will start, and those of each of them."""
        may_fork, self._may_fork = self._may_fork, False
        if may_fork:
            importer = self._imported(env)
            for line in () if importer.refusal else list(importer.child.lines):
                if line and not line.startswith(_MARK):
                    on_line(line)
            importer.on_line = on_line
            if importer.order(
                argv=argv, env=dict(env.items() - importer.env.items()), spares=spares
            ):
                return importer.child
            importer.close()
            self._reporter.note(f"each process imports vLLM anew, because {importer.refusal}")
        return self.enter_context(process.start(argv, _NOWHERE, env=env, on_line=on_line))
