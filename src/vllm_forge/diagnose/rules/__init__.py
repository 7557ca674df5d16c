"""The rules in this folder's TOML files, and a quick way to find those that fit a text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from string import ascii_letters
from typing import Literal, NamedTuple

import tomli
from pydantic import BaseModel, ConfigDict

Mark = Literal[
    "finished", "advanced", "served", "died", "wrapper", "tolerated", "ignored", "reason", "detail"
]
Role = Literal["sign", "mark", "rule"]
EVENTS = frozenset({"finished", "advanced", "served", "died"})

_KEPT = ascii_letters + "\r\n"
_LETTERS = bytes(ord(chr(c).lower() if chr(c) in _KEPT else " ") for c in range(256))
_QUOTES = re.compile(r"\\*['\"`\u2018\u2019\u201c\u201d]")


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Rule(_Data):
    """log.toml describes the fields."""

    kind: str
    patterns: tuple[str, ...] = ()
    cause: str
    fix: str
    level: Literal["cause", "symptom", "remark"] = "cause"
    unless: str | None = None
    only_with: tuple[str, ...] = ()
    not_with: tuple[str, ...] = ()
    raised_in: str | None = None
    family: bool = False
    """It is from families.toml, so it has no say in which error is the root."""
    possibly: bool = False
    despite: str | None = None
    restates: str | None = None
    hides: tuple[str, ...] = ()
    warns: bool = False
    blames: Literal["host", "memory"] | None = None

    def doubted(self) -> Rule:
        cause = f"Possibly: {self.cause.removeprefix('Possibly: ')}"
        return self.model_copy(update={"possibly": True, "cause": cause})


class Rules(_Data):
    schema_version: Literal[2]
    signs: dict[str, tuple[str, ...]]
    marks: dict[Mark, tuple[str, ...]]
    rules: tuple[Rule, ...]


class Pattern(NamedTuple):
    role: Role
    name: str
    rank: int
    source: str
    phrases: tuple[bytes, ...]
    words: frozenset[bytes]

    @property
    def key(self) -> bytes:
        return max(self.words, key=lambda word: (len(word), word))

    def search(self, text: str) -> re.Match[str] | None:
        return compiled(self.source).search(text)


@cache
def load() -> Rules:
    folder = Path(__file__).parent
    log = tomli.loads((folder / "log.toml").read_text("utf-8"))
    topics = [tomli.loads((folder / name).read_text("utf-8")) for name in log.pop("files")]
    for rule in topics[-1]["rules"]:
        rule["family"] = True
    read = (Rule.model_validate(rule) for topic in topics for rule in topic["rules"])
    return Rules.model_validate(log | {"rules": [r.doubted() if r.possibly else r for r in read]})


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


def letters(text: str) -> bytes:
    """The text in lower case, with a space for all but English letters and line ends."""
    return text.encode("ascii", "replace").translate(_LETTERS)


def uniform(text: str) -> str:
    """The text as patterns see it: one kind of quote, and one space between words."""
    return " ".join(_QUOTES.sub("'", text).split())


def _group(found: re.Match[str]) -> str:
    """A group ends a word on the side where each of its alternatives has a space or a sign."""
    choices = found[0].rstrip("?*+")[1:-1].split("|")
    left, right = ("".join(choice[end] for choice in choices if choice) for end in (0, -1))
    return "~".join("" if re.search(r"[a-zA-Z~?*]", side) else "/" for side in (left, right))


def phrases(pattern: str) -> tuple[bytes, ...]:
    """The runs of whole words in every match of a pattern, which are far quicker to look for."""
    # A / stands for what ends a word. A ~ may hold letters, so no word beside it is whole.
    text = re.sub(r"\\[^a-zA-Z]|\\[bdsW]", "/", pattern)
    text = re.sub(r"\[[^\]a-zA-Z^]*\]", "/", text)
    text = re.sub(r"\[[^\]]*\]|\\\w|[a-zA-Z](?=[?*+])", "~", text)
    text = re.sub(r"~(?:[?*+]|\{[\d,]+\})", "~", text)
    while "(" in text:
        text = re.sub(r"\(\?<?[=!][^()]*\)|\([^()a-zA-Z~]*\)", "/", text)
        text = re.sub(r"\([^()]*\)[?*+]?", _group, text, count=1)
    if "|" in text:
        raise ValueError(f"Put the alternatives of {pattern!r} in a group.")
    text = re.sub(r"[a-z~]*~[a-z~]*", "/", text.lower())
    return tuple(f" {run} ".encode() for run in re.findall(r"[a-z]+(?: [a-z]+)*", text))


def _pattern(role: Role, name: str, rank: int, source: str) -> Pattern:
    runs = phrases(source)
    return Pattern(role, name, rank, source, runs, frozenset(b"".join(runs).split()))


def patterns() -> Iterator[Pattern]:
    known = load()
    for name, sources in known.signs.items():
        yield from (_pattern("sign", name, 0, source) for source in sources)
    for name, sources in known.marks.items():
        yield from (_pattern("mark", name, 0, source) for source in sources)
    for rank, rule in enumerate(known.rules):
        yield from (_pattern("rule", rule.kind, rank, source) for source in rule.patterns)


@cache
def _index() -> dict[bytes, list[Pattern]]:
    index = defaultdict(list)
    for pattern in patterns():
        index[pattern.key].append(pattern)
    return dict(index)


def candidates(text: bytes) -> list[Pattern]:
    """The patterns whose phrases are all in these `letters`."""
    index, words = _index(), text.split()
    holds = (b" %b " % b" ".join(words)).__contains__
    have = set(words)
    near = (p for word in index.keys() & have for p in index[word] if p.words <= have)
    return [pattern for pattern in near if all(map(holds, pattern.phrases))]


@lru_cache(maxsize=128)
def marks(text: str) -> frozenset[str]:
    found = [p for p in candidates(letters(text)) if p.role == "mark"]
    text = uniform(text) if found else text
    return frozenset(p.name for p in found if p.search(text))
