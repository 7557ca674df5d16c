"""Find the causes in a log, by the rules in rules.toml, without holding the log in memory."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from vllm_forge.diagnose import rules
from vllm_forge.diagnose.rules import Rule

_BLOCK = 1 << 20
_REACH = 2000
"""A match is at most this long, and this much of a block is seen again with the next."""
_SHOWN = 400
_FALLBACK_LINES = 8
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Finding:
    rule: Rule | None
    excerpt: str
    """The line, and those after it that belong to the error."""
    number: int = 0

    def describe(self) -> dict[str, object]:
        assert self.rule is not None
        return {
            "kind": self.rule.kind,
            "line": self.excerpt.partition("\n")[0],
            "line_number": self.number,
            "cause": self.rule.cause,
            "fix": self.rule.fix,
        }


def _blocks(log: TextIO) -> Iterator[tuple[str, int, int, int]]:
    """Text, the span in which matches may start, and the number of its first line."""
    kept, start, number = "", 0, 1
    while True:
        read = log.read(_BLOCK).replace("\xa0", " ")  # as copied from a web page
        text = kept[:start] + _COLOUR.sub("", kept[start:] + read)
        end = max(start, len(text) - _REACH) if read else len(text)
        yield text, start, end, number
        if not read:
            return
        cut = max(0, end - _REACH)
        kept, start, number = text[cut:], end - cut, number + text.count("\n", 0, cut)


def _matches(text: str, start: int, end: int, pattern: re.Pattern[str]) -> Iterator[int]:
    opening = rules.opening(pattern)
    while (start := text.find(opening, start, end + len(opening) - 1)) >= 0:
        if pattern.match(text, start, start + _REACH):
            yield start
        start += 1


def _lines_at(text: str, place: int, after: int) -> list[str]:
    """Of an overlong line, the part around `place`."""
    begins = max(text.rfind("\n", max(0, place - _REACH), place) + 1, place - _SHOWN // 2)
    lines = filter(str.strip, text[begins : place + _REACH].split("\n"))
    return [_CONTROL.sub("", line[:_SHOWN]).rstrip() for line in lines][: 1 + after]


def _first(rule: Rule, text: str, start: int, end: int) -> int | None:
    def counts(place: int) -> bool:
        return not (rule.not_on_line and rule.not_on_line.search(_lines_at(text, place, 0)[0]))

    found = (next(filter(counts, _matches(text, start, end, p)), None) for p in rule.patterns)
    return min((place for place in found if place is not None), default=None)


def scan(log: TextIO) -> list[Finding]:
    """One finding for each kind, the root cause first. A symptom shows only if no cause does."""
    known, signs = rules.load(), set()
    found: dict[int, Finding] = {}
    for text, start, end, number in _blocks(log):
        for name, patterns in known.signs.items():
            if name not in signs and any(
                True for p in patterns for _ in _matches(text, start, end, p)
            ):
                signs.add(name)
        for rank, rule in enumerate(known.rules):
            if rank not in found and (place := _first(rule, text, start, end)) is not None:
                excerpt = "\n".join(_lines_at(text, place, rule.after))
                found[rank] = Finding(rule, excerpt, number + text.count("\n", 0, place))
    ranked = [(known.rules[rank], found[rank]) for rank in sorted(found)]
    levels = {
        level: [(r.kind, f) for r, f in ranked if r.level == level and signs.isdisjoint(r.not_with)]
        for level in ("cause", "symptom", "remark")
    }
    by_kind: dict[str, Finding] = {}
    for kind, finding in (*(levels["cause"] or levels["symptom"][:1]), *levels["remark"]):
        by_kind.setdefault(kind, finding)
    return list(by_kind.values())


def first_error(output: Sequence[str]) -> Finding:
    """Why a child failed: the root cause, or else the end of its output."""
    for finding in scan(io.StringIO("\n".join(output)))[:1]:
        if finding.rule and finding.rule.level != "remark":
            return finding
    lines = [_COLOUR.sub("", line)[:_SHOWN] for line in output if line.strip()]
    return Finding(None, "\n".join(lines[-_FALLBACK_LINES:]))
