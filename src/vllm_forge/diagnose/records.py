"""Group a log's lines into messages, and link each of Python's exceptions to its cause."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from vllm_forge.diagnose import evidence, rules
from vllm_forge.diagnose.lines import Line

_WORDS = set(
    b"fatal failed critical traceback line found undefined aborted exc make gmake"
    b" cannot unable could denied refused such timed unsupported".split()
)
_STEMS = re.compile(rb"error|exception|interrupt|warning|definition")

_HEAD = 600
"""So much of a line shows whether it starts an error."""
_MILD = ("W", "I", "D", "N")
"""The levels below an error's."""
_MOST_LINES = 30
_MOST_SOURCES = 64
_PATIENCE = 200
"""A message is over when this many lines of other processes have come since its last."""

_NAME = r"(?:[A-Za-z_]\w*\.)*(?:[A-Z_]\w*?)?"
_SPOT = r"[^\"|]+?:\d+: "
COMPILE, EXCEPTION, PLAIN = "compile-error", "python-error", "tool-error"
# The first line of an error, under the kind that it has if no rule knows it.
_SHAPES = {
    COMPILE: rf"{_SPOT}(?:(?:fatal )?error|Error|(?:致命)?错误)[:\uff1a]"
    r"|\{standard input\}\S* Error",
    "cmake-error": r"CMake Error",
    "link-error": r".{0,300}(?:undefined reference to|multiple definition of|\bld: cannot find)",
    EXCEPTION: rf"(?!Error\b){_NAME}(?:Error|Exception|Interrupt)(?:\(\w+\))?(?::|$)"
    r"|(?:[a-z_]\w*\.)+(?:[A-Z]\w+|\w*error)(?:: |:$)",
    PLAIN: r"(?:\S+ )?(?i:(?:fatal |internal compiler )?error|fatal)(?:\[\w+\])?:|\u00d7 |E: "
    r"|FAILED: |Fatal Python error|\S*make\S*: \*\*\*|ninja: build stopped|OMP: Error"
    r"|.{0,500}\[FUNC:\w+\]\[FILE:|E[A-Z\d]\d{4}:? ?\[PID|\[PID: \d+\] \S+ \w+\(E\w{5}\)"  # CANN
    r"|(?:docker: )?Error response|.{0,80}Aborted \(core"
    r"|.{0,200}(?:\b(?:ERROR|CRITICAL|FATAL)\b[:\] ]|\s[A-Z]\w+Error: )",
}
_SHAPE = re.compile("|".join(f"({pattern})" for pattern in _SHAPES.values()))
_KINDS = (None, *_SHAPES)
_WARNING = re.compile(
    r"(?:(?!(?i:error)|Exception).){0,200}?(?:\b(?:WARN(?:ING)?|INFO|DEBUG|DEPRECATION)\b"
    r"|[Ww]arning(?::| at | \(dev\))|\bnote: |警告)"
)
_FRAME = re.compile(r"File \"[^\"]*\", line \d+|Traceback \(most recent call last\)")
_RAISED = re.compile(rf"{_NAME}[A-Z]\w*[a-z]\w*(?::|$)")
_CHAIN = re.compile(r"The above exception was the direct cause|During handling of the above exc")
_CODE = re.compile(
    r"\d+ +\||-+> \d+ |\d+ {4}|│.*│$|│ exit code|[$+>]+ |\^"
    r"|(?:raise|except|assert|class|def|return|if|elif|echo) "
    r"|(?!\w*Error\(.*\)$|loc\()[\w.]+\((?:f?[\"']|$)"
    r"|f[\"']|#|//|(?:\[[^\]]*\]|Step \S+ :|STEP \S+) RUN "
)
_DIAGNOSTIC = re.compile(rf"{_SPOT}(?:\w*[Ww]arning|note|(?:fatal )?error):")


def has_error_sign(text: str) -> bool:
    """For the errors that have no English word to tell them by."""
    return "\u00d7 " in text or "错误" in text or "E: " in text


def notable_words(letters: bytes) -> set[bytes]:
    """Every line that this file's patterns are about has one of these."""
    words = set(letters.split())
    return words & _WORDS | set(filter(_STEMS.search, words) if _STEMS.search(letters) else ())


@dataclass(eq=False)
class Record:
    """One message."""

    lines: list[Line]
    shape: str | None
    """The kind of error that it looks like, if any."""
    warning: bool
    cause: Record | None = None
    """The first exception of its chain."""
    code: str = ""
    """The statement that raised it."""
    frame: str = ""
    """The traceback's line that says where that statement is."""
    packages: tuple[tuple[str, Line], ...] = ()
    """The caller and the package that failed, each with its last frame."""
    quoted: set[int] = field(default_factory=set)
    """Which of its lines are source code."""


@dataclass
class _Source:
    """Where one process is in its output."""

    seen: int = 0
    record: Record | None = None
    previous: Line | None = None
    frame: Line | None = None
    """The latest line of a traceback that has not reached its exception."""
    code: str = ""
    packages: tuple[tuple[str, Line], ...] = ()
    raised: Record | None = None
    chained: bool = False
    ignored: bool = False
    """The next exception is one that the program says it can do without."""


class Reader:
    """Takes lines, and hands each message to `done` when it is whole."""

    def __init__(self, done: Callable[[Record], None]) -> None:
        self.done = done
        self.sources: dict[str, _Source] = {}
        self.busy_until = 0
        """Up to this line, one that is not notable may still belong to a message."""

    def close(self) -> None:
        for source in self.sources.values():
            self._close(source)

    def _close(self, source: _Source) -> None:
        if record := source.record:
            source.record = None
            self.done(record)

    def add(self, line: Line, notable: bool) -> None:
        if line.source not in self.sources and len(self.sources) >= _MOST_SOURCES:
            self._close(self.sources.pop(next(iter(self.sources))))
        source = self.sources.get(line.source) or self.sources.setdefault(line.source, _Source())
        if line.number > source.seen + _PATIENCE:
            self._close(source)
            source.frame, source.chained, source.ignored = None, False, False
        if line.text:
            self._read(source, line, notable)
        source.previous = line
        if source.record or source.frame or source.chained:
            source.seen = line.number
            self.busy_until = line.number + _PATIENCE
        elif not any(other.record or other.frame for other in self.sources.values()):
            self.busy_until = 0

    def _read(self, source: _Source, line: Line, notable: bool) -> None:
        if line.cut:
            self._close(source)
            self.done(Record([line], PLAIN if "ERROR:" in line.text else None, False))
            return
        if _FRAME.match(line.text):
            self._close(source)
            if not source.frame:  # it is all there is to show if the log ends before the exception
                self.done(Record([line], None, source.ignored or line.level in _MILD))
            if not source.frame or line.text.startswith("Traceback"):
                source.packages = ()
            if line.text.startswith("File") and (name := evidence.package(line.text)):
                callers = [each for each in source.packages if each[0] != name]
                source.packages = (*callers[-1:], (name, line))
            source.frame, source.code = line, ""
            return
        if notable and _CHAIN.match(line.text):
            self._close(source)
            source.chained = True
            return
        found = _SHAPE.match(line.text[:_HEAD])
        shape = _KINDS[found.lastindex or 0] if found else None
        shape = shape or (PLAIN if "ERROR:" in line.text else None)
        frame, record = source.frame, source.record
        if frame and line.indent <= frame.indent and _RAISED.match(line.text):
            shape = shape or EXCEPTION
        if self._is_code(source, line, shape):
            source.code = source.code or line.text
            if "ERROR:" in line.text:
                self.done(Record([line], None, warning=True, quoted={0}))
            if record and record.shape and len(record.lines) < _MOST_LINES:
                record.quoted.add(len(record.lines))
                record.lines.append(line)
            return
        marks = rules.marks(line.text[:_HEAD])
        warning = line.level in _MILD or (
            shape != EXCEPTION and ("tolerated" in marks or bool(_WARNING.match(line.text)))
        )
        # The excerpt of a compile error has the next two lines, unless they matter by themselves.
        context = record and record.shape == COMPILE and len(record.lines) < 3 and not notable
        if record and (context or self._continues(source, record, line, shape, warning, marks)):
            record.lines.append(line)
            return
        self._close(source)
        if shape == EXCEPTION:
            self._raised(source, line, warning)
            return
        source.ignored = "ignored" in marks
        if shape or line.level:
            source.frame = None
        if not shape and line.level in ("E", "F", "C"):
            shape = PLAIN
        if shape or notable:
            source.record = Record([line], shape, warning or source.ignored)

    def _raised(self, source: _Source, line: Line, warning: bool) -> None:
        record = Record([line], EXCEPTION, warning or source.ignored)
        if (frame := source.frame) and frame.text.startswith("File"):
            record.code, record.frame, record.packages = source.code, frame.text, source.packages
        if source.chained and (last := source.raised):
            record.cause = last.cause or last
            record.warning = record.warning or last.warning
        source.record = source.raised = record
        source.frame, source.chained, source.ignored = None, False, False

    @staticmethod
    def _is_code(source: _Source, line: Line, shape: str | None) -> bool:
        frame, previous = source.frame, source.previous
        if shape not in (None, PLAIN, "link-error") and ": " in line.text:
            return False
        if frame and frame.text.startswith("File"):
            if line.indent > frame.indent and line.place == frame.place:
                return True
            if previous is frame and not shape and line.place == frame.place:
                return True  # in a log that has lost its indentation
        if previous and line.indent > previous.indent and _DIAGNOSTIC.match(previous.text[:_HEAD]):
            return True
        return bool(_CODE.match(line.text))

    @staticmethod
    def _continues(
        source: _Source,
        record: Record,
        line: Line,
        shape: str | None,
        warning: bool,
        marks: frozenset[str],
    ) -> bool:
        head = record.lines[0]
        if len(record.lines) >= _MOST_LINES or not marks.isdisjoint(rules.EVENTS):
            return False
        if (
            record.shape
            and not record.warning
            and (marks & {"detail", "reason"} or line.text[0] in "├╰│")
        ):
            return True
        if shape or (warning and not record.warning) or line.place not in ("", head.place):
            return False
        if record.warning and line.level != head.level:
            return False
        if line.indent > head.indent:
            return True
        adjoins = bool(source.previous and source.previous.text)
        # An exception's text may have many lines, and uv wraps the long ones that it passes on.
        more = " " in head.text or head.text.endswith(":")
        wrapped = record.shape and 4 <= head.indent == line.indent and len(record.lines) < 3
        goes_on = (record.shape == EXCEPTION and more) or (wrapped and not record.warning)
        return adjoins and bool(goes_on) and line.level in ("", head.level)
