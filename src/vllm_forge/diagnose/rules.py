"""rules.toml."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Literal

import tomli
from pydantic import BaseModel, ConfigDict, Field


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Rule(_Data):
    kind: str
    patterns: tuple[re.Pattern[str], ...]
    cause: str
    fix: str
    level: Literal["cause", "symptom", "remark"] = "cause"
    not_on_line: re.Pattern[str] | None = None
    not_with: tuple[str, ...] = ()
    after: int = Field(0, description="How many of the following lines belong to the error.")
    blames: Literal["host", "memory"] | None = None


class Rules(_Data):
    schema_version: Literal[1]
    signs: dict[str, tuple[re.Pattern[str], ...]]
    rules: tuple[Rule, ...]


@cache
def load() -> Rules:
    text = Path(__file__).with_name("rules.toml").read_text(encoding="utf-8")
    return Rules.model_validate(tomli.loads(text))


@cache
def opening(pattern: re.Pattern[str]) -> str:
    """The plain text that every match starts with, which is far quicker to look for."""
    found = re.match(r"(?:(?:[^\\.^$*+?{\[(|]|\\\W)(?![*?{]))*", pattern.pattern)
    assert found is not None
    return re.sub(r"\\(\W)", r"\1", found[0])
