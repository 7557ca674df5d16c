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
_SPREADS = re.compile(
    r"^undef|^pragma (?:pack|GCC +(?:optimize|target|visibility))"
    r"|^define \w+\b(?!\()(?s:.*)^include",
    re.MULTILINE,
)
"""In a file's directives. The last is a switch for a header, which another file may have read."""
_STATIC_VARIABLE = re.compile(r"\bthread_local\b|\bstatic\b(?![^;=(]*(?:\bconstexpr\b|\([^;]*?\{))")
_TOKEN = re.compile(r"\w+|::|\S")
_WORD = re.compile(r"\b[A-Za-z_]\w*")
_TYPE_KEYWORDS = {"struct", "class", "union", "enum"}
_KEYWORDS = _TYPE_KEYWORDS | {
    *("alignas", "__attribute__", "const", "decltype", "final", "noexcept", "operator"),
    *("override", "requires", "sizeof", "static_assert", "void"),
}


def _statements(tokens: Sequence[str]) -> Iterator[list[str]]:
    """Those at the level of a namespace, with nothing inside their brackets.

    The last is not empty if a bracket has stayed open.
    """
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
    yield statement if depth else []


def _declared(statement: Sequence[str]) -> Iterator[str]:
    angles = 0
    for before, token, after in zip(["", *statement], statement, statement[1:], strict=False):
        angles += (token == "<") - (token == ">")
        if angles or before == "::" or after == "::":
            continue
        if token in "=:":
            return
        is_named_here = before in _TYPE_KEYWORDS or after in "({[=;,"
        if is_named_here and token.isidentifier() and token not in _KEYWORDS:
            yield token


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


def _plain_function(statement: Sequence[str]) -> tuple[str, ...]:
    is_plain = {"template", "inline", "static", "constexpr"}.isdisjoint(statement)
    return _defined(statement)[-1:] if is_plain and "(" in statement else ()


def _is_variable(statement: Sequence[str]) -> bool:
    """`Type name(value);` is one. So the declaration of a function has to count as one too."""
    harmless = {"constexpr", "using", "typedef", "template", "static_assert", *_TYPE_KEYWORDS}
    has_body = "(" in statement and {"=", ";"}.isdisjoint(statement)
    return len(statement) > 1 and not has_body and harmless.isdisjoint(statement)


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
    def _parsed(self) -> list[list[str]]:
        return list(_statements(_TOKEN.findall(_DIRECTIVE.sub("", self._bare))))

    @property
    def _closed(self) -> list[list[str]]:
        return self._parsed[:-1]

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(_WORD.findall(self._bare))

    @cached_property
    def declared(self) -> frozenset[str]:
        """Outside of any function or class."""
        return frozenset(name for each in self._closed for name in _declared(each))

    @cached_property
    def defined(self) -> frozenset[tuple[str, ...]]:
        """The functions, variables and template instances, each with the classes that it names."""
        return frozenset(filter(None, map(_defined, self._closed)))

    @cached_property
    def functions(self) -> tuple[str, ...]:
        """Those that are neither templates, nor inline, nor static, in order."""
        return tuple(name for each in self._closed for name in _plain_function(each))

    @cached_property
    def has_state(self) -> bool:
        """Whether a variable may keep its value from one call to the next."""
        return bool(_STATIC_VARIABLE.search(self._bare)) or any(map(_is_variable, self._closed))

    @cached_property
    def macros(self) -> frozenset[str]:
        defines = (rest for kind, rest in self._directives if kind == "define")
        return frozenset(name for rest in defines for name in _WORD.findall(rest)[:1])

    @cached_property
    def includes(self) -> tuple[str, ...]:
        """Those in quotes."""
        named = (re.match(r'"(.+?)"', rest) for kind, rest in self._directives if kind == "include")
        return tuple(found[1] for found in named if found)

    @cached_property
    def is_contained(self) -> bool:
        """Whether only `declared` and `macros` can change the meaning of the code after it."""
        spreads = _SPREADS.search("\n".join(map(" ".join, self._directives))) or any(
            each[:2] == ["using", "namespace"] for each in self._closed
        )
        return not (spreads or self._parsed[-1])


class Reader:
    """Reads each file once. A header is looked for beside its user, and then in `folders`."""

    def __init__(self, *folders: Path) -> None:
        self._folders, self._read = folders, dict[Path, Outline]()

    def outline(self, path: Path) -> Outline:
        if path not in self._read:
            self._read[path] = Outline(path.read_text(encoding="utf-8-sig", errors="replace"))
        return self._read[path]

    def headers(self, path: Path) -> list[Path]:
        """Also those that it includes through others."""
        found = [path]
        for file in found:  # it grows
            for name in self.outline(file).includes:
                places = (Path(normpath(each / name)) for each in (file.parent, *self._folders))
                if (place := next(filter(Path.is_file, places), None)) and place not in found:
                    found.append(place)
        return found[1:]
