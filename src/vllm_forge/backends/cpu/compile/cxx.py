"""The names in a C++ file, read without a compiler. Both sides of every #if count."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import normpath
from pathlib import Path

_COMMENT_OR_TEXT = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|R"(\w*)\(.*?(?:\)\1"|\Z)|"(?:\\.|[^"\\\n])*"?"""
    r"""|\b\d[\w.']*|'(?:\\.|[^'\\\n])*'?""",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)[ \t]*(.*)", re.MULTILINE)
_TOKEN = re.compile(r"\w+|::|\S")
_WORD = re.compile(r"\b[A-Za-z_]\w*")
_TYPE_KEYWORDS = {"struct", "class", "union", "enum"}


def _statements(tokens: Sequence[str]) -> Iterator[list[str]]:
    """Those at the level of a namespace, with nothing inside their brackets."""
    depth, statement = 0, list[str]()
    for token in tokens:
        if depth:
            depth += (token in "({[") - (token in ")}]")
            if not depth and token == "}":
                yield statement
                statement = []
        elif token == "{" and ("namespace" in statement or statement == ["extern"]):
            statement = []
        elif token in ";}":
            yield [*statement, ";"]
            statement = []
        else:
            statement.append(token)
            depth = int(token in "({[")


def _defined(statement: Sequence[str]) -> tuple[str, ...]:
    """Empty if the statement defines no symbol."""
    is_bodiless = statement[-1:] == [";"]
    is_instance = is_bodiless and statement[0] == "template" and statement[1] != "<"
    only_declares = is_bodiless and "=" not in statement and {"(", "extern"} & set(statement)
    if not is_instance and (only_declares or _TYPE_KEYWORDS.intersection(statement[:1])):
        return ()
    angles, before, names = 0, "", list[str]()
    for token in statement:
        if not angles and token in ("(", "{", "[", "=", ";", "operator"):
            break
        angles += (token == "<") - (token == ">")
        if not angles and token not in (">", "~"):
            if token.isidentifier():
                names = [*names, token] if before == "::" else [token]
            before = token
    return tuple(names)


def _keep_texts(found: re.Match[str]) -> str:
    return " " if found[0].startswith(("/", 'R"')) else found[0]


class Outline:
    """Each answer is worked out when it is first asked for."""

    def __init__(self, text: str) -> None:
        self.code = _COMMENT_OR_TEXT.sub(_keep_texts, re.sub(r"\\\r?\n", "", text))
        """Without its comments."""

    @cached_property
    def _bare(self) -> str:
        return _COMMENT_OR_TEXT.sub(" ", self.code)

    @cached_property
    def _directives(self) -> list[tuple[str, str]]:
        return _DIRECTIVE.findall(self.code)

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(_WORD.findall(self._bare))

    @cached_property
    def defined(self) -> frozenset[tuple[str, ...]]:
        """The functions, variables and template instances, each with the classes that it names."""
        statements = _statements(_TOKEN.findall(_DIRECTIVE.sub("", self._bare)))
        return frozenset(filter(None, map(_defined, statements)))

    @cached_property
    def includes(self) -> tuple[str, ...]:
        """Those in quotes."""
        named = (re.match(r'"(.+?)"', rest) for kind, rest in self._directives if kind == "include")
        return tuple(found[1] for found in named if found)


class Reader:
    """Reads each file once. A header is looked for beside its user."""

    def __init__(self) -> None:
        self._read = dict[Path, Outline]()

    def outline(self, path: Path) -> Outline:
        if path not in self._read:
            self._read[path] = Outline(path.read_text(encoding="utf-8-sig", errors="replace"))
        return self._read[path]

    def headers(self, path: Path) -> list[Path]:
        """Also those that it includes through others."""
        found = [path]
        for file in found:  # it grows
            for name in self.outline(file).includes:
                if (place := Path(normpath(file.parent / name))).is_file() and place not in found:
                    found.append(place)
        return found[1:]
