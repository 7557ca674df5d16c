"""Guess which source files define a symbol that the linker lacks. A wrong guess costs only time."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from vllm_forge.backends.cpu.compile import cxx

_MANGLED = re.compile(r"_Z(?:T[VITCS]|GV|T[hv][n\d_]+?_(?=N))?(N[KRO]*)?L?(?=\d)")
"""Up to the first name. The symbol may be a table of a class, or a thunk of a method."""
_LENGTH = re.compile(r"\d+")


def names_in(symbol: str) -> tuple[str, ...]:
    """The namespaces, classes and name of a mangled symbol, up to any template arguments."""
    if not (start := _MANGLED.match(symbol)):
        return (symbol,)
    names, place = list[str](), start.end()
    while (length := _LENGTH.match(symbol, place)) and (start[1] or not names):
        place = length.end() + int(length[0])
        names.append(symbol[length.end() : place])
    return tuple(names)


class Index:
    def __init__(self, sources: Mapping[str, Path]) -> None:
        """`sources` has the source file of each object file."""
        self._defining: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._words: dict[str, frozenset[str]] = {}
        reader = cxx.Reader()
        headers = {path: reader.headers(path) for path in sources.values()}
        users = Counter(header for each in headers.values() for header in each)
        for name, path in sources.items():
            # A header that no other file includes is a part of this one.
            parts = [
                reader.outline(p) for p in (path, *headers[path]) if users[p] <= 1 or p == path
            ]
            self._words[name] = frozenset[str]().union(*(part.words for part in parts))
            for names in (names for part in parts for names in part.defined):
                for end in range(len(names)):  # a class's tables are with its methods
                    self._defining[names[: end + 1]].add(name)

    def _defining_it(self, names: tuple[str, ...]) -> set[str]:
        """A definition may leave out any of the namespaces at its start."""
        found = (self._defining.get(names[start:]) for start in range(len(names)))
        return next(filter(None, found), set())

    def _naming(self, *words: str) -> set[str]:
        return {name for name, held in self._words.items() if held.issuperset(words)}

    def guesses(self, symbols: Collection[str]) -> Iterator[set[str]]:
        """Sets of object files, the likeliest first. The last has them all."""
        wanted = set(map(names_in, symbols))
        yield {name for names in wanted for name in self._defining_it(names)}
        for count in (2, 1):  # a macro may write the definition
            yield {name for names in wanted for name in self._naming(*names[-count:])}
        # It may also add an ending to the name.
        starts = {each[-1][: cut.start()] for each in wanted for cut in re.finditer("_", each[-1])}
        yield from map(self._naming, sorted(starts, key=lambda start: (-len(start), start)))
        yield set(self._words)
