"""`explain`: the causes in a log."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from vllm_forge import diagnose
from vllm_forge.context import Context
from vllm_forge.errors import RequestError


def explain(ctx: Context, file: str) -> dict[str, Any]:
    source = sys.stdin.fileno() if file == "-" else Path(file).expanduser()
    try:
        with open(source, encoding="utf-8-sig", errors="replace", newline="\n") as log:  # noqa: PTH123
            found = diagnose.scan(log)
    except OSError as error:
        raise RequestError(f"Cannot read {file}: {error.strerror}.", "Name a log file.") from error
    return {"findings": [finding.describe() for finding in found]}
