"""How work tells the user about itself. The command line supplies the implementations."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal, Protocol

Advance = Callable[[int, int], None]
"""Takes how much is done, and of how much."""

Unit = Literal["bytes", "steps"]


class Reporter(Protocol):
    def started(self, stage: str) -> None: ...

    def finished(self, stage: str, summary: str, seconds: float) -> None: ...

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def bar(self, label: str, unit: Unit) -> AbstractContextManager[Advance]: ...
