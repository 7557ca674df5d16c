"""Short hashes of pieces of a source, which change with the code and not with its layout."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from vllm_forge.sources import code
from vllm_forge.sources.code import Definition, Tokens
from vllm_forge.store.digest import value_sha256

_WORD = re.compile(r"[A-Za-z_]\w*")


def of(value: object) -> str:
    return value_sha256(value)[:16]


def _words(tokens: Tokens) -> set[str]:
    spelled = (token for token in set(tokens) if token[0] == "#" or token.isidentifier())
    return set(_WORD.findall(" ".join(spelled)))


def _label(file: str, found: Definition) -> str:
    """The members of a C++ class share its label."""
    names = list(dict.fromkeys(filter(None, (found.owner, found.name))))
    names = names if file.endswith(".py") else names[:1]
    return f"{file}::{'.'.join(names)}" if names else file


class Reader:
    """Reads each file of a source once."""

    def __init__(self, source: Path, ignored: Collection[str] = ()) -> None:
        self._source, self._ignored = source, ignored
        self.text = cache(self._text)
        self.tokens = cache(lambda file: code.tokens(file, self.text(file)))
        self._definitions = cache(lambda file: code.definitions(file, self.text(file)))

    def _text(self, file: str) -> str:
        return (self._source / file).read_text(encoding="utf-8-sig", errors="surrogateescape")

    def files(self, patterns: Iterable[str]) -> list[str]:
        paths = (path for each in patterns for path in self._source.glob(each) if path.is_file())
        names = {str(path.relative_to(self._source)) for path in paths}
        return sorted(n for n in names if not any(fnmatchcase(n, each) for each in self._ignored))

    def _select(self, selector: str) -> Iterator[tuple[str, Definition]]:
        pattern, _, wanted = selector.partition("::")
        owner, _, name = wanted.rpartition(".")
        for file in self.files([pattern]):
            if not wanted:
                yield file, Definition("", "", self.tokens(file))
            elif max(re.split("[#*]", name), key=len) not in self.text(file):
                continue
            elif name.startswith("#"):
                for group in code.conditional_groups(self.tokens(file), name[1:]):
                    yield file, Definition("", name, group)
            else:
                for each in self._definitions(file):
                    is_named = fnmatchcase(each.name, name) and fnmatchcase(each.owner, owner)
                    if is_named or fnmatchcase(each.owner, wanted) or each.name == code.UNCLEAR:
                        yield file, each

    def reached(self, selectors: Iterable[str], within: Iterable[str]) -> dict[str, list[Tokens]]:
        """The selected code, and each definition `within` these files that it leads to by name.

        The nearest pieces come first.

        A selector is FILE, FILE::NAME, FILE::CLASS.NAME, or FILE::#WORD for each `#if` that holds
        the word. All but the word may have wildcards.
        """
        found = [each for selector in selectors for each in self._select(selector)]
        known = dict.fromkeys(found)
        others = [(file, each) for file in self.files(within) for each in self._definitions(file)]
        words = {code.UNCLEAR}
        owners, files = {""}, set()
        while found:
            for file, each in found:
                words |= _words(each.tokens)
                owners.add(each.owner)
                files.add(file)
            found = [
                (file, each)
                for file, each in others
                if (each.name in words or not each.name)
                and (file in files or (each.name and not each.is_local))
                and (each.owner in owners or each.owner in words)
                and (file, each) not in known
            ]
            known |= dict.fromkeys(found)
        pieces = defaultdict(list)
        for file, each in known:
            pieces[_label(file, each)].append(each.tokens)
        return dict(pieces)


def differing(found: Mapping[str, str], seen: Mapping[str, str]) -> list[str]:
    """In the order of `found`, so that the cause comes before what follows from it."""
    return [name for name in {**found, **seen} if found.get(name) != seen.get(name)]
