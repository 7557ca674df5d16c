"""Read the output of CMake and ninja, to tell our own failures from those of the source."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from vllm_forge.backends.cpu import steps, tuning
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.errors import BuildError, step_failed

_FAILED_HOOK = re.compile(r"^vllm-forge step ([\w-]+) failed: (.*)")
"""As recipes/cpu/cmake prints it."""
_FAILED = re.compile(r"^FAILED: (?:\[code=\d+\] )?(\S+)")
_OUR_STEP = re.compile(r"CMakeFiles/\w+\.dir/steps/\w+/(\S+?\.cpp)(\.\d+\.cpp)?\.o")
"""The object of a source that steps.cmake has written. It is named after its first file.

A part of a file also has a number.
"""
_UNKNOWN_TO_TORCH = re.compile(
    r"error: .(\w+). is not a member of .(?:at|torch)\b"
    r"|error: .at::_ops::(\w+). has not been declared"
)
_MISSING_PART = re.compile(r"(?:undefined reference to|hidden symbol) .*forge_main_loop")


class TuningDoesNotCompile(Exception):
    """The compiler's errors are in the files of these additions."""

    def __init__(self, names: list[str]) -> None:
        self.left_out = dict.fromkeys(names, "it does not compile with this source")


class OperatorIsLeftOut(Exception):
    """The source calls an operator in a way that `operator_headers` has not seen."""

    def __init__(self, name: str) -> None:
        self.name = name


class StepsDoNotCompile(Exception):
    """Only batches, or parts of a file, have failed. The files alone may still compile."""

    def __init__(self, names: set[str], cause: BuildError) -> None:
        self.names, self.cause = names, cause


class Heed:
    """Call it with each line."""

    def __init__(self, plan: CpuPlan, operators_left_out: Collection[str] = ()) -> None:
        self._plan, self._operators_left_out = plan, operators_left_out
        self._operators: list[str] = []
        self._hooks: list[tuple[str, str]] = []
        self._additions: list[str] = []
        self._steps: set[str] = set()
        self._has_failed_alone = False

    def __call__(self, line: str) -> None:
        self._hooks += _FAILED_HOOK.findall(line)
        self._additions += (n for n in tuning.blamed(line) if n in self._plan.tuning.applied)
        if _MISSING_PART.search(line):
            self._steps.add(steps.ATTENTION)
        if "multiple definition of" in line:
            self._steps.update(name for name, part in _OUR_STEP.findall(line) if part)
        unknown = map("".join, _UNKNOWN_TO_TORCH.findall(line))
        self._operators += (name for name in unknown if name in self._operators_left_out)
        for output in _FAILED.findall(line):
            if ours := _OUR_STEP.fullmatch(output):
                self._steps.add(ours[1])
            elif output.endswith(".o"):
                self._has_failed_alone = True

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except BuildError as error:
            if self._hooks:
                raise step_failed(*self._hooks[0], own_source=self._plan.own_source) from error
            if self._operators:
                raise OperatorIsLeftOut(self._operators[0]) from error
            if self._additions:
                raise TuningDoesNotCompile(self._additions) from error
            if self._steps and not self._has_failed_alone:
                raise StepsDoNotCompile(self._steps, error) from error
            raise
