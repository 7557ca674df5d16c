"""Ask for vLLM's API key on every route. vLLM itself asks only below a few prefixes.

`serve` names this class in vLLM's `--middleware`. It takes the keys from vLLM's own options.
"""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

_App = Callable[[Any, Any, Any], Awaitable[None]]


def _keys(scope: Any) -> list[bytes]:
    given = scope["app"].state.args.api_key or [os.environ.get("VLLM_API_KEY")]
    return [os.fsencode(key) for key in given if key]


def _is_public(scope: Any, headers: dict[bytes, bytes]) -> bool:
    """vLLM's CORS middleware answers a preflight itself, so no route sees it."""
    if scope.get("method") == "OPTIONS":
        return {b"origin", b"access-control-request-method"} <= headers.keys()
    health = ("/health", scope.get("root_path", "") + "/health")
    return scope.get("method") in ("GET", "HEAD") and scope["path"] in health


def _is_allowed(scope: Any) -> bool:
    headers, keys = dict(scope["headers"]), _keys(scope)
    scheme, _, sent = headers.get(b"authorization", b"").partition(b" ")
    has_key = scheme.lower() == b"bearer" and any(hmac.compare_digest(sent, key) for key in keys)
    return has_key or not keys or _is_public(scope, headers)


class KeyGuard:
    def __init__(self, app: _App) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or _is_allowed(scope):
            await self._app(scope, receive, send)
            return
        kind = "websocket.http" if scope["type"] == "websocket" else "http"
        headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
        await send({"type": f"{kind}.response.start", "status": 401, "headers": headers})
        await send({"type": f"{kind}.response.body", "body": b'{"error":"Unauthorized"}'})
