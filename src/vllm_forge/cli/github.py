"""In GitHub Actions, each stage's notes fold, and the checks go to the job's summary."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_forge.cli import render
from vllm_forge.cli.terminal import Plain
from vllm_forge.redaction import redact

_MARKS = {"passed": "✅ passed", "failed": "❌ failed", "not_run": "⚪ not run"}


def is_active() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


class Folding(Plain):
    _open = False

    def started(self, stage: str) -> None:
        self._print(f"::group::{stage}")
        self._open = True

    def finished(self, stage: str, summary: str, seconds: float) -> None:
        self.close()
        super().finished(stage, summary, seconds)

    def close(self) -> None:
        """Before an error too, which must not be folded away."""
        if self._open:
            self._print("::endgroup::")
        self._open = False


def _text(value: object) -> str:
    """Markdown shows a character reference as that character, whatever it would mean."""
    words = redact(str(value)).split()
    return re.sub(r"[^A-Za-z0-9 ,]", lambda found: f"&#{ord(found[0])};", " ".join(words))


def _summary(result: Mapping[str, Any], error: str | None) -> Iterator[str]:
    wheels = [wheel["file"] for wheel in result.get("wheels", ())]
    wheels = wheels or result.get("compared") or [result.get("wheel", "Checks")]
    yield f"### {_text(', '.join(wheels))}\n"
    if error:
        yield f"**{_text(error)}**\n"
    if "differences" in result:
        yield "| Part | From A to B |\n| --- | --- |"
        for line in render.differences(dict(result)):
            yield f"| {_text(line[:12])} | {_text(line[12:])} |"
    if checks := result.get("checks"):
        yield "| Check | Result | Where | Note |\n| --- | --- | --- | --- |"
        for check in checks:
            where, note = (_text(check[key] or "") for key in ("cpu", "reason"))
            yield f"| {_text(check['name'])} | {_MARKS[check['status']]} | {where} | {note} |"


def summarise(result: Mapping[str, Any], error: str | None = None) -> None:
    if (
        is_active()
        and (path := os.environ.get("GITHUB_STEP_SUMMARY"))
        and (error or "checks" in result or "differences" in result)
    ):
        with suppress(OSError), Path(path).open("a", encoding="utf-8", errors="replace") as file:
            file.write("\n".join(_summary(result, error)) + "\n\n")
