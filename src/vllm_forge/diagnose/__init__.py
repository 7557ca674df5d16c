"""Find the first real error in a child's output, by the rules in rules.toml."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tomli
from pydantic import BaseModel, ConfigDict, Field

_FALLBACK_LINES = 8
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: str
    pattern: re.Pattern[str]
    after: int = Field(0, description="How many of the following lines belong to the error.")
    host: bool = Field(False, description="The machine is at fault, not the source or the wheel.")
    memory: bool = Field(False, description="What it lacks is memory.")
    fix: str | None = None


@dataclass(frozen=True)
class Finding:
    excerpt: str
    rule: Rule | None


@cache
def _rules() -> tuple[Rule, ...]:
    text = Path(__file__).with_name("rules.toml").read_text(encoding="utf-8")
    return tuple(Rule.model_validate(rule) for rule in tomli.loads(text)["rules"])


def first_error(output: Sequence[str]) -> Finding:
    """The first line that the earliest matching rule names, or else the end of the output."""
    lines = [_COLOUR.sub("", line)[:400] for line in output if line.strip()]
    for rule in _rules():
        for number, line in enumerate(lines):
            if rule.pattern.search(line):
                return Finding("\n".join(lines[number : number + 1 + rule.after]), rule)
    return Finding("\n".join(lines[-_FALLBACK_LINES:]), None)
