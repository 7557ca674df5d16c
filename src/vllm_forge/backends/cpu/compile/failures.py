"""Read the output of CMake and ninja, to tell our own failures from those of the source."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from vllm_forge.backends.cpu.compile import tuning
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.errors import BuildError, step_failed

_FAILED_HOOK = re.compile(r"^vllm-forge step ([\w-]+) failed: (.*)")
"""As recipes/cpu/cmake prints it."""
_UNKNOWN_TO_TORCH = re.compile(
    r"error: .(\w+). is not a member of .(?:at|torch)\b"
    r"|error: .at::_ops::(\w+). has not been declared"
)
_MESSAGE = re.compile(r"(.*?:\d+:) +(?:fatal )?(error|warning|(?:recursively )?required)\b")
_INCLUDED = re.compile(r"(In file included| +) from ")


class TuningDoesNotCompile(Exception):
    """The compiler's errors are in the files of these additions."""

    def __init__(self, names: list[str]) -> None:
        self.left_out = dict.fromkeys(names, "it does not compile with this source")


class OperatorIsLeftOut(Exception):
    """The source calls an operator in a way that `operator_headers` has not seen."""

    def __init__(self, name: str) -> None:
        self.name = name


class Blame:
    """Finds the additions that have an error in their own code, or in a template that they call.

    That one of them includes a file is no reason: some only pass on to vLLM's header.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._including: list[str] = []
        self._calling: list[str] = []

    def read(self, line: str) -> None:
        if included := _INCLUDED.match(line):
            earlier = [] if included[1].strip() else self._including
            self._including = earlier + tuning.named_in(line)
        elif message := _MESSAGE.match(line):
            place, kind = message.groups()
            self._calling += tuning.named_in(place)
            if kind == "error":
                is_in_shared_header = "recipe/tuning/include/" in place
                self.names += self._calling or (self._including[:1] if is_in_shared_header else [])
            if kind in ("error", "warning"):
                self._calling = []


class OutputReader:
    """Call it with each line."""

    def __init__(self, plan: CpuPlan, operators_left_out: Collection[str] = ()) -> None:
        self._plan, self._operators_left_out = plan, operators_left_out
        self._operators: list[str] = []
        self._hooks: list[tuple[str, str]] = []
        self._blame = Blame()

    def __call__(self, line: str) -> None:
        self._hooks += _FAILED_HOOK.findall(line)
        self._blame.read(line)
        unknown = map("".join, _UNKNOWN_TO_TORCH.findall(line))
        self._operators += (name for name in unknown if name in self._operators_left_out)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except BuildError as error:
            if self._hooks:
                raise step_failed(*self._hooks[0], own_source=self._plan.own_source) from error
            if self._operators:
                raise OperatorIsLeftOut(self._operators[0]) from error
            if blamed := [name for name in self._blame.names if name in self._plan.tuning.applied]:
                raise TuningDoesNotCompile(blamed) from error
            raise
