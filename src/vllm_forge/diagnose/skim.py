"""Tell quickly, by their words alone, which lines of a log are worth reading."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_forge.diagnose import records, rules
from vllm_forge.diagnose.lines import Block

_READ_IN_FULL = 8
"""So many blocks are always read, which is the whole of most logs."""
_REMEMBERED = 20_000


class LineHints(NamedTuple):
    signs: tuple[rules.Pattern, ...] = ()
    """Those that the line may hold."""
    notable: bool = False
    """It may start a message that matters."""


HintsByLine = dict[bytes, LineHints]
"""By a line's `rules.letters`. A line that is not in it holds nothing of interest."""


def _starts_a_message(pattern: rules.Pattern) -> bool:
    return pattern.role == "rule" or pattern.name in rules.EVENTS


def _hints_of(letters: bytes) -> LineHints:
    fitting = rules.candidates(letters)
    notable = any(map(_starts_a_message, fitting)) or bool(records.notable_words(letters))
    return LineHints(tuple(pattern for pattern in fitting if pattern.role == "sign"), notable)


def _survey(block: Block) -> tuple[HintsByLine, set[int]]:
    """The block's lines of interest, and hashes that stand for what they say."""
    texts = set(rules.letters(block.text).splitlines())
    whole = b" ".join(texts)
    fitting = rules.candidates(whole)
    if (
        not block.text.endswith(("\n", "\r")) and len(texts) == 1
    ):  # a part of an overlong line, which never repeats exactly
        signs = tuple(pattern for pattern in fitting if pattern.role == "sign")
        return {whole: LineHints(signs, True)}, {*map(hash, fitting), "ERROR:" in block.text}
    keys = {p.key for p in fitting if p.role == "sign" or _starts_a_message(p)}
    keys.update(records.notable_words(whole))
    hits = ((text, _hints_of(text)) for text in texts if not keys.isdisjoint(text.split()))
    hints = {text: hint for text, hint in hits if any(hint)}
    return hints, set(map(hash, hints))


def worth_reading(blocks: Iterable[Block]) -> Iterator[tuple[Block, HintsByLine]]:
    """The start, the end, and the blocks around each line that may matter and is new.

    A line is not new if it differs from an earlier one only in its numbers.
    """
    held: deque[tuple[Block, HintsByLine]] = deque(maxlen=3)
    met: set[int] = set()
    due = _READ_IN_FULL
    for block in blocks:
        hints, said = _survey(block)
        held.append((block, hints))
        if not said <= met:
            due = max(due, 2)
            if len(met) > _REMEMBERED:
                met.clear()
            met |= said
        if due:
            due -= 1
            yield from held
            held.clear()
    yield from held
