"""Decide which of a log's messages is the root error, and which rule explains it."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from itertools import accumulate

from vllm_forge.diagnose import evidence, rules
from vllm_forge.diagnose.records import EXCEPTION, PLAIN, Record
from vllm_forge.diagnose.rules import Rule

SHOWN = 400
_SHOWN_LINES = 6
_KEPT = 50
"""After this many errors, only those that bring a new rule or shape are kept."""
_LONGEST_CHAIN = 10
_NEAR = 5
_DEEPER = re.compile(r"Caused by:|cause:|[├╰]─▶")
_DOUBTFUL = re.compile(
    r"(?i)(?!--).{0,400}?"
    r"(?:(?<!\S)(?<!0 )(?:error|failed|traceback)(?:[:! ]|\.?$)|: (?:command )?not found"
    r"|(?:^|: )(?:cannot|could not|unable to|unsupported|no such) "
    r"|(?:denied|refused|timed out)\.?$)"
)
_PYDANTIC = re.compile(r"\d+ validation errors? for \S+$")


@dataclass(frozen=True)
class Finding:
    rule: Rule | None
    excerpt: str
    """The error's first lines."""
    number: int = 0
    line: str = ""
    """The one that says most, which `number` counts to."""
    evidence: tuple[str, ...] = ()

    def describe(self) -> dict[str, object]:
        assert self.rule is not None
        return {
            "kind": self.rule.kind,
            "line": self.line,
            "line_number": self.number,
            "cause": self.rule.cause,
            "fix": self.rule.fix,
            "possibly": self.rule.possibly,
            "evidence": list(self.evidence),
        }


@dataclass(eq=False)
class _Message:
    record: Record
    matches: dict[int, tuple[int, int]]
    """For the rank of each rule whose pattern it has, the line and the column."""
    wrapper: bool
    """It only says that something else failed."""
    notice: bool
    """It does not even say what."""
    outer: list[_Message] = field(default_factory=list)
    """The exceptions that this one led to."""

    @property
    def number(self) -> int:
        return self.record.lines[0].number

    def finding(self, rule: Rule, match: tuple[int, int] | None = None, *seen: str) -> Finding:
        texts = [line.text for line in self.record.lines]
        index, column = match or (_telling(texts), max(0, texts[0].find("ERROR:")))
        start = column - SHOWN // 2 if column > SHOWN * 3 // 4 else 0
        texts[index] = line = texts[index][start:]
        if len(texts) == 1 and " " not in line and self.record.code:
            line = f"{line.rstrip(':')}, at: {self.record.code}"
        elif line.endswith(":") or " " not in line:
            line = " ".join(texts[index : index + _SHOWN_LINES])
        elif reason := next((text for text in texts[index + 1 :] if _is_reason(text)), None):
            line = f"{line[:SHOWN]} {reason}"
        line = line[: 2 * SHOWN]
        shown = [text[:SHOWN] for at, text in enumerate(texts) if at < _SHOWN_LINES or at == index]
        if packages := self.record.packages:
            names = ", called from ".join(name for name, _ in reversed(packages))
            seen += (f"line {packages[-1][1].number}: the code that failed is in {names}",)
        return Finding(rule, "\n".join(shown), self.record.lines[index].number, line, seen)


def _is_reason(text: str) -> bool:
    return "reason" in rules.marks(text)


def _telling(texts: list[str]) -> int:
    """Which line of an error holds its reason: pydantic and uv give that after a heading."""
    if len(texts) > 1 and _PYDANTIC.search(texts[0]):
        return 1
    return max((at for at, text in enumerate(texts) if _DEEPER.match(text)), default=0)


def _matches(record: Record) -> dict[int, tuple[int, int]]:
    texts = ["" if at in record.quoted else line.text for at, line in enumerate(record.lines)]
    fitting = [p for p in rules.candidates(rules.letters(" ".join(texts))) if p.role == "rule"]
    if not fitting:
        return {}
    texts = [text and rules.uniform(text) + " " for text in texts]
    whole, starts = "".join(texts).rstrip(), [0, *accumulate(map(len, texts))]
    origins = [f"{record.frame} {record.code}", *(at.text for _, at in record.packages[-1:])]
    origins = [re.sub(r'(?<=File ")|\\', "/", each) for each in origins]  # as absolute POSIX paths
    found: dict[int, tuple[int, int]] = {}
    for pattern in fitting:
        rule = rules.load().rules[pattern.rank]
        if rule.raised_in and not any(map(rules.compiled(rule.raised_in).search, origins)):
            continue
        match = pattern.search(whole)
        if match and not (rule.unless and rules.compiled(rule.unless).search(whole)):
            index = bisect_right(starts, match.start()) - 1
            place = index, match.start() - starts[index]
            found[pattern.rank] = min(place, found.get(pattern.rank, place))
    return found


def _stopped(line: _Message, errors: list[_Message]) -> bool:
    """A line without an error's form stopped nothing if the run failed only long after it."""
    later = [error.number for error in errors if error.record.shape and error.number > line.number]
    return not later or later[0] - line.number <= _NEAR


class Judge:
    """Takes a log's messages, and keeps the few that may matter in the end."""

    def __init__(self) -> None:
        self.rules = rules.load().rules
        self.signs = defaultdict[str, deque[evidence.Seen]](lambda: deque(maxlen=10 * _KEPT))
        self.errors: list[_Message] = []
        self.earlier: list[_Message] = []
        """Those that failed a request, or ended a run before a restart."""
        self.died = False
        self.passed: _Message | None = None
        """The first error that the run got over."""
        self.doubt: _Message | None = None
        """The first line that has the words of an error, but not the form of one."""
        self.warnings: dict[int, _Message] = {}
        self.remarks: dict[int, _Message] = {}

    def add(self, record: Record) -> None:
        head = record.lines[0]
        marks = frozenset[str]() if head.cut else rules.marks(head.text)
        if not marks.isdisjoint(rules.EVENTS):
            self._advance(marks, head.source)
        hollow = len(record.lines) == 1 and head.text.endswith(":") and not record.code
        notice = hollow or "died" in marks
        message = _Message(record, _matches(record), notice or "wrapper" in marks, notice)
        serious = False
        for rank in message.matches:
            remark = self.rules[rank].level == "remark"
            serious = serious or not remark
            if remark or record.warning:
                (self.remarks if remark else self.warnings).setdefault(rank, message)
        if record.warning:
            if "ERROR:" in head.text or (record.shape and head.level == "E"):
                self.passed = self.passed or message
        elif record.cause and (roots := [e for e in self.errors if e.record is record.cause]):
            roots[0].outer = [*roots[0].outer, message][:_LONGEST_CHAIN]
        elif (record.shape or serious) and self._is_new(message):
            self.errors.append(message)
        elif not self.doubt and _DOUBTFUL.match(head.text):
            self.doubt = message

    def _is_new(self, message: _Message) -> bool:
        def key(each: _Message) -> object:
            return each.wrapper, each.record.shape, each.matches.keys()

        mine = key(message)
        return len(self.errors) < _KEPT or (
            len(self.errors) < 10 * _KEPT and all(key(kept) != mine for kept in self.errors[_KEPT:])
        )

    def _advance(self, marks: frozenset[str], source: str) -> None:
        """Put aside the errors that the run has got over."""
        everyone = "finished" in marks
        if "died" in marks or (self.died and not everyone):
            self.died = True
            return
        over = [e for e in self.errors if everyone or e.record.lines[0].source == source]
        self.errors = [error for error in self.errors if error not in over]
        if self.died or "served" in marks:
            self.earlier = (self.earlier + over)[:_KEPT]
        self.passed = self.passed or next((error for error in over if error.record.shape), None)
        if "served" not in marks:
            self.warnings, self.doubt, self.died = self._lasting(), None, False

    def _lasting(self) -> dict[int, _Message]:
        return {rank: each for rank, each in self.warnings.items() if self.rules[rank].warns}

    def _applies(self, rule: Rule) -> bool:
        return self.signs.keys() >= {*rule.only_with} and not self.signs.keys() & rule.not_with

    def _before(self, sign: str, message: _Message) -> list[evidence.Seen]:
        return [seen for seen in self.signs.get(sign, ()) if seen[0] < message.number]

    def _explained(self, message: _Message) -> list[Finding]:
        """By its best rule. A line that is only a detail can give a cause, but nothing weaker."""
        for rank, match in sorted(message.matches.items()):
            rule, against = self.rules[rank], []
            if rule.despite:
                text = rules.uniform(message.record.lines[match[0]].text)
                for named in filter(None, (rules.compiled(p).search(text) for p in rule.patterns)):
                    against = evidence.presence(named["name"], self._before(rule.despite, message))
                if not against:
                    continue
            if (rule.level == "cause" or match[0] == 0) and self._applies(rule):
                given = dict(evidence.arguments(rule.fix, self._before("arguments", message)))
                doubt = rule.level == "cause" and any(given.values())
                return [message.finding(rule.doubted() if doubt else rule, match, *against, *given)]
        return []

    def _rule(self, message: _Message) -> Rule | None:
        """The rule that knows this very error, which a family's does not."""
        rule = next((finding.rule for finding in self._explained(message)), None)
        return None if rule and rule.family else rule

    def _is_error(self, message: _Message) -> bool:
        if rule := self._rule(message):
            return rule.level != "remark"
        return bool(message.record.shape or self._explained(message))

    def _is_known(self, message: _Message) -> bool:
        rule = self._rule(message)
        return rule is not None and rule.level == "cause"

    def _root_of(self, error: _Message) -> _Message:
        """The first exception of a chain that says something, or one that says the same better."""
        chain = [each for each in (error, *error.outer) if self._rule(each) or not each.wrapper]
        root = chain[0] if chain else error
        for outer in chain[1:]:
            rule = self._rule(outer)
            text = rules.uniform(root.record.lines[0].text)
            if rule and rule.restates and rules.compiled(rule.restates).search(text):
                root = outer
        return root

    def _is_grave(self, error: _Message) -> bool:
        """Tools print many errors that stop nothing, so those rank below the others."""
        record = error.record
        plain = record.shape in (PLAIN, None) and not any(_is_reason(x.text) for x in record.lines)
        return bool(self._rule(error)) or not (error.wrapper or plain)

    def _first(self, errors: list[_Message]) -> _Message | None:
        in_order = sorted(errors, key=lambda error: error.number)
        roots = list(filter(self._is_error, map(self._root_of, in_order)))
        grave = [root for root in roots if self._is_grave(root)]
        if not grave:
            roots = [root for root in roots if root.record.shape or _stopped(root, roots)]
            return min(roots, key=lambda x: (x.wrapper, x.notice, not x.record.shape), default=None)
        first = grave[0]
        for root in filter(self._is_known, grave):
            rule = self._rule(root)
            same_tool = root.record.shape == first.record.shape != EXCEPTION
            if root is first or same_tool or (rule and rule.blames):
                return root
        return first

    def _named(self, kind: str) -> Rule:
        return next(rule for rule in self.rules if rule.kind == kind and not rule.patterns)

    def _root_cause(self) -> list[Finding]:
        root = self._first(self.errors) or self._first(self.earlier)
        if root is None:
            return []
        rule = self._rule(root)
        if rule is None:
            shape = root.record.shape or EXCEPTION
            if family := self._explained(root):
                outer = next(filter(self._is_known, root.outer), None)
                return family + (self._explained(outer) if outer else [])
            return [root.finding(self._named(shape))]
        for other in (*self.warnings.values(), *self.errors):
            if any(self.rules[rank].kind in rule.hides for rank in other.matches):
                return self._explained(other) or self._explained(root)
        return self._explained(root)

    def _warned(self) -> list[Finding]:
        """What a warning tells of, for a log in which nothing failed."""
        for message in self._lasting().values():
            rule = self._rule(message)
            if rule and rule.level != "remark" and "started" not in self.signs:
                cause = f"This is only a warning, and nothing failed in this log. {rule.cause}"
                remark = rule.model_copy(update={"level": "remark", "cause": cause})
                return [replace(self._explained(message)[0], rule=remark)]
        return []

    def findings(self) -> list[Finding]:
        found = self._root_cause() or self._warned()
        remarks = [
            message.finding(self.rules[rank], message.matches[rank])
            for rank, message in sorted(self.remarks.items())
            if self._applies(self.rules[rank])
        ]
        if self.passed and not found and all(r.number != self.passed.number for r in remarks):
            remarks.append(self.passed.finding(self._named("passing-error")))
        if self.doubt and not found and not remarks:
            remarks.append(self.doubt.finding(self._named("possible-error")))
        by_kind = {each.rule.kind: each for each in reversed(found + remarks) if each.rule}
        return [each for each in found + remarks if each in by_kind.values()]
