"""`probe`: check a running server."""

from __future__ import annotations

import os
from typing import Any

from vllm_forge.context import Context
from vllm_forge.errors import CheckError, RequestError
from vllm_forge.serving import endpoint
from vllm_forge.serving.probe import Probe
from vllm_forge.wheels import checks
from vllm_forge.wheels.checks import Check

SECONDS = 1800.0
"""For all the checks together."""
_HEALTH = "serve.health"


def probe(ctx: Context, url: str) -> dict[str, Any]:
    secret = ctx.settings.api_key
    key = (secret.get_secret_value() if secret else os.environ.get("VLLM_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise RequestError("The API key has a character that HTTP cannot carry.", "Copy it again.")
    server = endpoint.parse(url, key or None)
    try:
        model = endpoint.choose_model(server, ctx.settings.model)
    except endpoint.Problem as found:
        failed = Check(name=_HEALTH, status="failed", reason=found.message).model_dump()
        report = {"url": server.base, "problem": found.kind, "checks": [failed]}
        raise CheckError(found.message, found.advice, report=report) from found
    asking = Probe(server, model, SECONDS)
    done = [Check(name=_HEALTH, status="passed"), *asking.check_all(), *asking.check_key()]
    result: dict[str, Any] = {"url": server.base, "model": model, "problem": None, **asking.speed}
    result |= {"offers": asking.offers, "checks": [check.model_dump() for check in done]}
    if bad := checks.failed(done):
        lines = "".join(f"\n{check.name}: {check.reason}" for check in bad)
        raise CheckError(
            f"The server failed its checks.{lines}", "Run `explain` on its log.", report=result
        )
    return result
