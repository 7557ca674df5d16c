"""Python, C++ and CMake as tokens without comments and layout, and as a list of definitions.

Where it cannot tell what a piece of code defines, it gives that piece no name. `fingerprints`
counts all such pieces, so doubt can only make a fingerprint more sensitive.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

Tokens = tuple[str, ...]
UNCLEAR = "the code"

_QUOTED = r'"(?:\\.|[^"\\\n])*"'
_CXX_TOKEN = re.compile(
    r"//[^\n]*|/\*.*?(?:\*/|\Z)"
    rf"""|((?:u8|[uUL])?R"(\w*)\(.*?\)\2"|{_QUOTED}|'(?:\\.|[^'\\\n])*'|\d[\w.']*"""
    r"|define[ \t]+\w+\(|\w+|::|->|\+\+|--|&&|\|\||[-+*/%&|^!=<>]=|\n|\S)",
    re.DOTALL,
)
_CMAKE_TOKEN = re.compile(r'#\[\[.*?\]\]|#[^\n]*|("(?:\\.|[^"\\])*"|[()]|[^\s()#"]+)', re.DOTALL)
_NAMES_NOTHING = re.compile(r"# (?:if|el|endif|pragma once|include < \w+ >)")
"""The last is a header of the standard library."""
_TYPES = {"class", "struct", "union", "enum"}
_ATTRIBUTES = {"__attribute__", "alignas", "decltype", "requires", "noexcept"}


class Definition(NamedTuple):
    owner: str
    """The class that it is a member of, if any."""
    name: str
    """A class's name stands for its head, constructors and operators."""
    tokens: Tokens
    is_local: bool = False
    """Whether it matters only where other code of its file is in use, as an import does."""


def _is_cmake(file: str) -> bool:
    return file.endswith((".cmake", "CMakeLists.txt"))


def tokens(file: str, text: str) -> Tokens:
    if file.endswith(".py"):
        module = _parsed(text)
        return tuple(_python_tokens(module)) if module else tuple(text.splitlines(keepends=True))
    if _is_cmake(file):
        return tuple(filter(None, _CMAKE_TOKEN.findall(text)))
    return _cxx_tokens(text)


def definitions(file: str, text: str) -> list[Definition]:
    """A file that cannot be divided is one definition, with the name UNCLEAR."""
    if file.endswith(".py"):
        if module := _parsed(text):
            return list(_python_definitions(module.body, ""))
    elif (ends := _closing_brackets(found := tokens(file, text))) is not None:
        if _is_cmake(file):
            return list(_cmake_commands(found, ends))
        return list(_Cxx(found, ends).definitions(0, len(found), ""))
    return [Definition("", UNCLEAR, tokens(file, text))]


def _parsed(text: str) -> ast.Module | None:
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError):
        warnings.simplefilter("ignore")
        return ast.parse(text)
    return None


def _is_comment(node: object) -> bool:
    text = node.value if isinstance(node, ast.Expr) else None
    return isinstance(text, ast.Constant) and isinstance(text.value, str)


def _python_tokens(node: object) -> Iterator[str]:
    """Empty fields, and empty parts of an f-string, are left out: they differ between Pythons."""
    if isinstance(node, ast.Constant):
        yield f'"{node.value!a}'
    elif isinstance(node, list):
        for item in node:
            yield from () if _is_comment(item) else _python_tokens(item)
    elif isinstance(node, ast.AST):
        yield f"({type(node).__name__}"
        for field, value in ast.iter_fields(node):
            if isinstance(node, ast.JoinedStr):
                value = [each for each in value if getattr(each, "value", None) != ""]
            if value not in (None, []):
                yield from (f".{field}", *_python_tokens(value))
        yield ")"
    else:
        yield str(node)


def _bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield "" if node.name == "*" else node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name | ast.Attribute):
        if not isinstance(node.ctx, ast.Load):
            yield node.id if isinstance(node, ast.Name) else node.attr
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _python_definitions(body: Sequence[ast.stmt], owner: str) -> Iterator[Definition]:
    for node in body:
        parts: list[ast.stmt] = [node]
        if isinstance(node, ast.ImportFrom):
            parts = [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
        elif isinstance(node, ast.ClassDef) and not owner:
            yield from _python_definitions(node.body, node.name)
            node.body = []
        for part in parts:
            for name in dict.fromkeys(_bound_names(part)):
                is_special = owner and name.startswith("__") and name.endswith("__")
                is_local = isinstance(part, ast.Import | ast.ImportFrom | ast.Assign)
                found = tuple(_python_tokens(part))
                yield Definition(owner, owner if is_special else name, found, is_local)


def _cxx_tokens(text: str) -> Tokens:
    """A directive is one token."""
    found: list[str] = []
    start = 0
    for token, _ in _CXX_TOKEN.findall(text.replace("\\\n", "") + "\n"):
        if token == "\n":
            if found[start : start + 1] == ["#"]:
                found[start:] = [re.sub(r"^# define\s+", "# define ", " ".join(found[start:]))]
            start = len(found)
        elif token:
            found.append(token)
    return tuple(found)


def _closing_brackets(found: Tokens) -> dict[int, int] | None:
    """By the place of each opening one. They do not pair up if each side of an #if opens one."""
    ends, opened = {}, []
    for place, token in enumerate(found):
        if token in ("(", "[", "{"):
            opened.append(place)
        elif token in (")", "]", "}"):
            if not opened:
                return None
            ends[opened.pop()] = place
    return None if opened else ends


def _cmake_commands(found: Tokens, ends: dict[int, int]) -> Iterator[Definition]:
    """Each is named by its first argument."""
    done = 0
    for start, end in sorted(ends.items()):
        if start > done:
            yield Definition("", found[start + 1], found[start - 1 : end + 1])
            done = end


def conditional_groups(found: Tokens, word: str) -> Iterator[Tokens]:
    """The innermost `#if ... #endif` around each use of a word in C++, with all of its sides."""
    opened: list[int] = []
    wanted = set()
    for place, token in enumerate(found):
        if token.startswith("# if"):
            opened.append(place)
        if opened and word in token.split() and not token.startswith(f"# define {word} "):
            wanted.add(opened[-1])
        if opened and token.startswith("# endif") and (start := opened.pop()) in wanted:
            yield found[start : place + 1]


class _Cxx:
    def __init__(self, found: Tokens, ends: dict[int, int]) -> None:
        self._tokens, self._ends = found, ends
        self._conditions: list[Tokens] = []
        opened: list[Tokens] = []
        current: Tokens = ()
        for token in found:
            self._conditions.append(current)
            if token.startswith("# if"):
                opened.append(current)
            if token.startswith(("# if", "# el")):
                current = (*current, token)
            elif token.startswith("# endif") and opened:
                current = opened.pop()

    def _text(self, start: int, end: int) -> Tokens:
        """With the conditions under which it is compiled."""
        return self._conditions[start] + self._tokens[start:end]

    def _head(self, start: int, stop: int) -> tuple[list[str], int]:
        """A statement's tokens outside of brackets, up to the place of its `{` or `;`."""
        head, place = list[str](), start
        while place < stop and (token := self._tokens[place]) not in ("{", ";"):
            if head[-1:] and head[-1] in _ATTRIBUTES and token == "(":
                head.pop()
            elif token != "[" or self._tokens[place + 1] != "[":
                head.append(token)
            place = self._ends.get(place, place) + 1
        return head, place

    def definitions(self, start: int, stop: int, owner: str) -> Iterator[Definition]:
        while start < stop:
            first = self._tokens[start]
            if first.startswith("#") or first in (";", ":", "public", "protected", "private"):
                if macro := re.match(r"# (?:define|undef) (\w+)", first):
                    yield Definition("", macro[1], self._text(start, start + 1))
                elif first.startswith("#") and not _NAMES_NOTHING.match(first):
                    yield Definition("", "", self._text(start, start + 1))
                start += 1
                continue
            head, body = self._head(start, stop)
            end, has_body = self._ends.get(body, body), body in self._ends
            if has_body and ("namespace" in head or head == ["extern", '"C"']):
                yield from self.definitions(body + 1, end, owner)
            elif first != "static_assert":
                scope, name, is_class = _named(head, owner)
                if has_body and is_class and not owner:
                    yield from self.definitions(body + 1, end, name)
                    yield Definition(scope, name, self._text(start, body))
                else:
                    yield Definition(scope, name or owner, self._text(start, end + 1))
            start = end + 1


def _without_angles(head: Sequence[str]) -> Iterator[str]:
    depth = 0
    for token in head:
        depth += token == "<"
        if not depth:
            yield token
        depth -= depth and token == ">"


def _named(head: Sequence[str], owner: str) -> tuple[str, str, bool]:
    """The class and the name that a statement defines, and whether that is a class itself."""
    plain = [token for token in _without_angles(head) if token not in ("template", "final", "~")]
    before = list(takewhile(lambda token: token not in ("(", "[", "=", ":"), plain))
    is_unclear = (
        {"operator", "namespace", ","}.intersection(before)
        or len(before) < 2  # a constructor, or a macro that may define anything
        or (before[0] == "enum" and before[1] not in _TYPES)
        or before[-1] in _TYPES
        or not before[-1].isidentifier()
    )
    if is_unclear:
        return owner, "", False
    is_class = before[0] in _TYPES - {"enum"} and "(" not in plain
    is_member = before[-2] == "::" and len(before) > 2 and before[-3][0].isupper()
    return before[-3] if is_member else owner, before[-1], is_class
