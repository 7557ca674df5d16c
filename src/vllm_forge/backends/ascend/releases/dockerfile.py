"""The build arguments and the base image of a Dockerfile."""

from __future__ import annotations

import re
from dataclasses import dataclass

_INSTRUCTION = re.compile(r"^[ \t]*(ARG|FROM)[ \t]+(.*)", re.IGNORECASE | re.MULTILINE)
_ARGUMENT = re.compile(r"""(\w+)=(?:"([^"]*)"|'([^']*)'|(\S*))""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")


@dataclass(frozen=True)
class Dockerfile:
    arguments: dict[str, str]
    """The default of each ARG that has one."""
    images: list[str]
    """Of each stage, with those defaults filled in."""


def parse(text: str, **given: str) -> Dockerfile:
    """`given` is as --build-arg."""
    arguments, images = dict(given), []

    def expand(value: str) -> str:
        return _VARIABLE.sub(lambda m: arguments.get(m[1] or m[2]) or m[3] or "", value)[:1000]

    for instruction, rest in _INSTRUCTION.findall(re.sub(r"\\[ \t]*\r?\n", " ", text)):
        if instruction.upper() == "FROM":
            images += [expand(word) for word in rest.split() if not word.startswith("--")][:1]
            continue
        for name, double, single, bare in _ARGUMENT.findall(rest):
            arguments[name] = given.get(name) or single or expand(double or bare)
    return Dockerfile(arguments, images)
