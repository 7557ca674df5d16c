"""A model's config.json, read with care: any key may be missing, or of another type."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_forge.errors import RequestError

MAX_BYTES = 64 << 20
BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class UnknownShape(RequestError):
    """The config is sound, but we cannot work out the model's sizes."""

    def __init__(self, why: str, advice: str | None = None) -> None:
        usual = "Run `install` first, so that `fit` can ask vLLM, or name its --prefix."
        super().__init__(f"The model's sizes are not known: {why}.", advice or usual)


@dataclass(frozen=True)
class Section:
    values: Mapping[str, Any]

    def number(self, *names: str, default: int | None = None) -> int:
        """The first of several spellings that has a value."""
        for name in names:
            value: Any = self.values.get(name)
            if type(value) in (int, float) and 0 < value < 1 << 40 and value == int(value):
                return int(value)
        if default is None:
            raise UnknownShape(f"its config.json has no number for {names[0]}")
        return default

    def word(self, name: str) -> str:
        return str(self.values.get(name) or "").lower()

    def words(self, *names: str) -> list[str]:
        lists = (self.values.get(name) for name in names)
        return [str(each) for found in lists if isinstance(found, list) for each in found]

    def part(self, *names: str) -> Section | None:
        found = (self.values.get(name) for name in names)
        return next((Section(value) for value in found if isinstance(value, dict)), None)

    @property
    def text(self) -> Section:
        """That of the language model, in a model that also takes images or sound."""
        return self.part("text_config", "llm_config", "language_config") or self

    @property
    def dtype(self) -> str:
        stated = (
            each.word(name) for each in (self, self.text) for name in ("dtype", "torch_dtype")
        )
        return next((name for name in stated if name in BYTES), "float32")


def read(path: Path) -> Section:
    advice = "Download the model again."
    if path.stat().st_size > MAX_BYTES:
        raise RequestError(f"{path} is over {MAX_BYTES >> 20} MiB.", advice)
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not JSON: {error}.", advice) from error
    if not isinstance(values, dict):
        raise RequestError(f"{path} is not a JSON object.", advice)
    return Section(values)
