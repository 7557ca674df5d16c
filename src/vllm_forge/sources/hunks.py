"""Put a file's hunks into its text, each at the one place where it belongs."""

from __future__ import annotations

import heapq
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from vllm_forge.errors import BuildError
from vllm_forge.sources.diffs import Hunk

_LONGEST_RUN = 8
_REBASE = "Rebase the patch on this release."
_REMAKE = "Make the patch again on this release, or with more lines of context."


def _trimmed(line: str) -> str:
    text = line.rstrip("\r\n")
    return text.rstrip(" \t") + line[len(text) :]


def _with_crlf(hunks: list[Hunk], text: str) -> list[Hunk]:
    """An editor gives a whole patch one kind of line end. A CRLF file keeps its own."""
    lost = all("\r" not in "".join(h.body) and h.side("-") != h.side("+") for h in hunks)
    if not (lost and 0 < text.count("\n") == text.count("\r\n")):
        return hunks
    return [replace(h, body=[line.replace("\n", "\r\n") for line in h.body]) for h in hunks]


class _Pattern:
    """The lines that a hunk expects. Unless `exact`, an editor may have trimmed them."""

    def __init__(self, hunk: Hunk, *, exact: bool) -> None:
        self.lines, body = hunk.side("-"), set(hunk.body)
        self.exact = exact or any(line[1:] != _trimmed(line[1:]) for line in body)
        # What a trimmed patch both removes and adds may have differed in its blanks.
        self._changed = {line[1:] for line in body if line[0] == "-" and f"+{line[1:]}" in body}

    def is_at(self, lines: Sequence[str], start: int) -> bool:
        return 0 <= start <= len(lines) - len(self.lines) and all(
            lines[at] == want
            or (not self.exact and want not in self._changed and _trimmed(lines[at]) == want)
            for at, want in enumerate(self.lines, start)
        )


class _Text:
    """Lines with an index of each run of `width` of them, so that no search reads them all."""

    def __init__(self, lines: list[str], width: int) -> None:
        self.lines, self._width = lines, width
        self._indexed = 0
        self._runs: dict[tuple[bool, tuple[str, ...]], list[int]] = defaultdict(list)

    def _index(self) -> None:
        for at in range(self._indexed, len(self.lines) - self._width + 1):
            if all(run := tuple(self.lines[at : at + self._width])):
                self._runs[True, run].append(at)
                self._runs[False, tuple(map(_trimmed, run))].append(at)
            self._indexed = at + 1

    def nearest(
        self, pattern: _Pattern, goal: int, first: int = 0, tie: Literal[-1, 1] = 1
    ) -> int | None:
        """The match from `first` on that is nearest to `goal`. Of two, `tie` 1 takes the later."""
        if goal >= first and pattern.is_at(self.lines, goal):
            return goal
        self._index()
        runs = (
            self._runs[pattern.exact, tuple(pattern.lines[at : at + self._width])]
            for at in range(len(pattern.lines) - self._width + 1)
        )
        offset, rarest = min(enumerate(runs), key=lambda each: len(each[1]), default=(0, []))
        low, middle = (bisect_left(rarest, at + offset) for at in (first, max(first, goal)))
        sides = (range(middle, len(rarest)), range(middle - 1, low - 1, -1))[::tie]
        starts = heapq.merge(
            *((rarest[n] - offset for n in side) for side in sides), key=lambda at: abs(at - goal)
        )
        return next((start for start in starts if pattern.is_at(self.lines, start)), None)


def _nearest(places: Iterable[int | None], goal: int) -> int | None:
    found = (place for place in places if place is not None)
    return min(found, key=lambda place: (abs(place - goal), -place), default=None)


class _Misfit(Exception):
    """What is wrong with a hunk, with `{}` for its place, and the advice."""


class _Edit:
    """One pass through a file."""

    def __init__(self, text: str, hunks: list[Hunk]) -> None:
        width = min([_LONGEST_RUN, *filter(None, (len(hunk.side("-")) for hunk in hunks))])
        self._source = _Text(re.findall(r"[^\n]*\n|[^\n]+", text), width)
        self._done = self._drift = 0
        self._result: list[str] = []
        self._passed = _Text([], width)  # the result, with "" for each line that a hunk has used

    @property
    def text(self) -> str:
        return "".join(self._result + self._source.lines[self._done :])

    def _gits_place(self, pattern: _Pattern, stated: int) -> int | None:
        """git also looks among the lines that earlier hunks have passed."""
        growth = len(self._result) - self._done
        if (ahead := self._source.nearest(pattern, stated, self._done)) == stated:
            return ahead
        behind = self._passed.nearest(pattern, stated + growth)
        return _nearest((ahead, None if behind is None else behind - growth), stated)

    def _held_place(self, hunk: Hunk, pattern: _Pattern) -> int | None:
        """git holds a hunk to the file's start or end if the hunk shows that it was made there."""
        lines, held = self._source.lines, None
        if hunk.start <= 1:
            held = 0
            if self._done or not pattern.is_at(lines, held):
                raise _Misfit("was made at line 1, but does not match the start of {}.", _REBASE)
        if hunk.body[-1][0] != " ":
            last = len(lines) - len(pattern.lines)
            if held not in (None, last) or last < self._done or not pattern.is_at(lines, last):
                raise _Misfit("has no context after it, but does not match the end of {}.", _REMAKE)
            held = last
        return held

    def _place(self, hunk: Hunk, stated: int, held_to_ends: bool) -> int:
        exact, trimmed = _Pattern(hunk, exact=True), _Pattern(hunk, exact=False)
        # GNU patch expects a hunk to move with the one before it, and git does not. They must
        # agree, and not only because they break a tie in the same way.
        start = self._source.nearest(trimmed, stated + self._drift, self._done, tie=-1)
        gits = self._gits_place(exact, stated)
        gits = self._gits_place(trimmed, stated) if gits is None else gits
        if start is None and gits is not None:
            raise _Misfit("matches only above the hunk before it, in {}.", _REBASE)
        if start is None:
            cut = " The patch ends inside this hunk, so it may be cut off." if hunk.cut else ""
            raise _Misfit("does not match {}." + cut, _REBASE)
        held = self._held_place(hunk, trimmed) if held_to_ends else None
        if start != (gits if held is None else held):
            raise _Misfit("matches more than one place in {}.", _REMAKE)
        return start

    def apply(self, hunk: Hunk, held_to_ends: bool) -> None:
        lines, count = self._source.lines, len(hunk.side("-"))
        stated = hunk.start - bool(count)
        start = self._place(hunk, stated, held_to_ends)
        found = iter(lines[start : start + count])
        kept = [line[1:] if line[0] == "+" else next(found) for line in hunk.body]
        new = [line for line, signed in zip(kept, hunk.body, strict=True) if signed[0] != "-"]
        self._result += lines[self._done : start]
        self._passed.lines += lines[self._done : start] + [""] * len(new)
        self._done, self._drift = start + count, start - stated
        joined = [*self._result[-1:], *new, *lines[self._done : self._done + 1]]
        if not all(line.endswith("\n") for line in joined[:-1]):
            raise _Misfit("does not match the end of {}.", _REBASE)
        self._result += new


def changed(text: str, hunks: list[Hunk], patch: str, name: str, *, held_to_ends: bool) -> str:
    """Without `held_to_ends`, a hunk may lack context, as with `git apply --unidiff-zero`."""
    edit = _Edit(text, hunks)
    for number, hunk in enumerate(_with_crlf(hunks, text), 1):
        try:
            edit.apply(hunk, held_to_ends)
        except _Misfit as misfit:
            cause, advice = misfit.args
            where = f"{name} near line {hunk.start} (see line {hunk.line} of the patch)"
            raise BuildError(f"Hunk {number} of {patch} {cause.format(where)}", advice) from None
    return edit.text
