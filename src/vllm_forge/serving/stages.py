"""Pass a server's output on, and tell from it how far the start has come."""

from __future__ import annotations

import re
import sys
import time
from collections import deque
from collections.abc import Callable

from vllm_forge import process
from vllm_forge.reporter import Reporter

_STAGES = {
    "start": re.compile(r"Loading model from scratch|Starting to load model"),
    "weights": re.compile(r"Model loading took|Loading model weights took"),
    "warm-up": re.compile(r"Application startup complete"),
}
"""Each with the line that ends it. The last one's comes from uvicorn, at any level of vLLM's."""
_ROUTINE = re.compile(
    r"^(\(\w+ pid=\d+\) ?)?(INFO\b|\s*$|(Loading|Fetching) .*: +\d+%)"
    r"|[Tt]riton not (found|available)|No CUDA runtime|Using MEMBIND policy|Enforce eager set"
    r"|Inductor compilation was disabled|leaving Torch threads"
)
"""The warnings among these come at every start on a CPU."""
_FAULT = re.compile(r"\bERROR\b|Traceback \(most")
_KEPT_LINES = 5000


class Output:
    """A terminal gets the routine lines of a start only if that fails."""

    def __init__(self) -> None:
        self._reached = 0
        self._hides = sys.stderr.isatty()
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)

    @property
    def is_listening(self) -> bool:
        return self._reached == len(_STAGES)

    def relay(self, line: str) -> None:
        if _FAULT.search(line):
            self.failed()
        if self._hides and _ROUTINE.search(line):
            self._lines.append(line)
        else:
            print(line, file=sys.stderr, flush=True)
        for number, end in enumerate(_STAGES.values(), 1):
            if number > self._reached and end.search(line):
                self._reached = number

    def follow(self, reporter: Reporter, start: Callable[[], process.Child]) -> process.Child:
        """Returns once the server listens, or has ended."""
        child = None
        for number, stage in enumerate(_STAGES, 1):
            began = time.monotonic()
            reporter.started(stage)
            child = child or start()
            while self._reached < number:
                if child.process.poll() is not None:
                    return child
                time.sleep(0.05)
            reporter.finished(stage, "", time.monotonic() - began)
        assert child
        return child

    def ready(self) -> None:
        self._hides = False

    def failed(self) -> None:
        if self._hides and self._lines:
            print(*self._lines, sep="\n", file=sys.stderr, flush=True)
        self._hides = False
