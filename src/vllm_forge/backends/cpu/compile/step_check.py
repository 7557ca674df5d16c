"""Ask the compiler whether a batch, or a file in parts, means what upstream's build means.

It is too slow for a build, so build_matrix/seen/record.py runs it once for each release.
"""

from __future__ import annotations

import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

UNOPTIMISED = ("-O0", "-w", "-Wno-psabi", "-fno-section-anchors", "-fdata-sections")
"""Each function is then compiled by itself, and calls each other one by its full name."""
_NOT_DATA = re.compile(
    r"(?m)^[ \t]*(?:(?:#|//|\.(?!\d?byte|ascii|[hx]?word|long|quad|string|value|zero|\S+:)).*)?\n"
)
"""Comments, empty lines, and the directives that hold no value."""
_LABEL = re.compile(r"(?m)^(\.LC\d+|[A-Za-z_][\w.$]*):\n")
_NUMBERED = re.compile(r"(?<=\.L)[A-Z]*\d+|(?<=\w\.)\d+\b")
"""GCC counts its own names through the whole file."""
_STARTUP = re.compile(r"__static_initialization_and_destruction|_GLOBAL__sub_I|__tls_init")
_OWN_VARIABLE = re.compile(
    r"(?m)^\t\.section\t\.t?(?:bss|data)(?!\.rel\.ro)\.(?:rel\.)?(?:local\.)?(\S+?),"
)
_HARMLESS = re.compile(r"_igamc?_helper_|kTanhfConstants|avx10_2_available")
"""Constants in torch's Math.h and in Arm's tanh, and one answer of the CPU that vLLM keeps."""


@dataclass(frozen=True)
class Meaning:
    symbols: frozenset[str]
    """The assembly of each function and table."""
    variables: frozenset[str]
    """Those that can change, and of which each compiled file has its own copy."""


def meaning(command: Sequence[str], text: str) -> Meaning:
    """`command` is the compiler with its options, and `text` is the file to compile."""
    code = subprocess.check_output([*command, "-xc++", "-S", "-o", "-", "-"], input=text, text=True)
    _, *parts = _LABEL.split(_NOT_DATA.sub("", code))
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    symbols = (
        re.sub(r"\.LC\d+\b", lambda label: repr(bodies.get(label[0])), f"{name}:\n{body}")
        for name, body in bodies.items()
        if not (name.startswith(".LC") or _STARTUP.search(name))
    )
    shared = re.findall(r"(?m)^\t\.(?:weak|globa?l)\t(\S+)", code)
    own = (name for name in _OWN_VARIABLE.findall(code) if not _HARMLESS.search(name))
    return Meaning(
        frozenset(_NUMBERED.sub("", each) for each in symbols), frozenset(own).difference(shared)
    )


def shared_variables(units: Sequence[Meaning]) -> Iterator[str]:
    counts = Counter(name for unit in units for name in unit.variables)
    for name in sorted(name for name, count in counts.items() if count > 1):
        yield f"more than one of its files has the variable {name}"


def batch_problems(batch: Meaning, files: Sequence[Meaning]) -> Iterator[str]:
    yield from shared_variables(files)
    alone = frozenset[str]().union(*(each.symbols for each in files))
    for symbol in sorted(alone ^ batch.symbols):
        yield f"only {'alone' if symbol in alone else 'in the batch'} does it have {symbol}"
