"""`develop`: an environment that runs vLLM from the user's checkout."""

from __future__ import annotations

from typing import Any

from vllm_forge import backends
from vllm_forge.context import Context


def develop(ctx: Context) -> dict[str, Any]:
    """Always for this machine's CPU, unless the settings file names another kind of target."""
    target = ctx.settings.target
    return (backends.for_target(target) if target else backends.get("cpu")).develop(ctx)
