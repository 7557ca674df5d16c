"""The proxy and the company's CA, put where requests, uv, git, curl and pyenv each look."""

from __future__ import annotations

import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vllm_forge import redaction
from vllm_forge.errors import RequestError
from vllm_forge.network import indexes
from vllm_forge.settings import Settings

_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")
_PROXY_VARIABLES = ("https_proxy", "http_proxy", "HTTPS_PROXY", "HTTP_PROXY")
_GIT_STALL = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "300"}
"""Bytes a second, and seconds. By itself, git waits for a silent server without end."""
_ANY_PROXY = (*_PROXY_VARIABLES, "all_proxy", "ALL_PROXY")


def _with_public_roots(path: Path) -> bytes:
    """Most tools take a bundle in place of the public roots, which other hosts still need."""
    import certifi

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise RequestError(
            f"{path} is not a bundle of PEM certificates ({error.strerror}).",
            "Correct ca_bundle. `openssl x509 -inform der` converts a binary certificate.",
        ) from error
    own = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    return b"\n".join([own, Path(certifi.where()).read_bytes()])


def uses_socks() -> bool:
    return any(os.environ.get(name, "").lower().startswith("socks") for name in _ANY_PROXY)


@contextmanager
def configured(settings: Settings) -> Iterator[None]:
    """Our own downloads read these variables, and children that may download inherit them."""
    if settings.api_key:
        redaction.learn_key(settings.api_key.get_secret_value())
    # Desktops write socks://, which neither requests nor httpx knows.
    changes = {
        name: value.replace("socks", "socks5", 1)
        for name in _ANY_PROXY
        if (value := os.environ.get(name, "")).startswith("socks://")
    }
    in_use = any(map(os.environ.get, _PROXY_VARIABLES))
    if proxy := settings.proxy or (not in_use and indexes.pip_setting("proxy")):
        changes |= dict.fromkeys(_PROXY_VARIABLES, redaction.learn_proxy(proxy))
    with ExitStack() as stack:
        if settings.ca_bundle:
            joined = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".pem"))
            joined.write(_with_public_roots(settings.ca_bundle))
            joined.flush()
            changes |= dict.fromkeys(_CA_VARIABLES, joined.name)
        elif users := next(filter(None, map(os.environ.get, _CA_VARIABLES[:3])), None) or (
            indexes.pip_setting("cert")
        ):
            changes |= {name: users for name in _CA_VARIABLES if not os.environ.get(name)}
        before = dict(os.environ)
        os.environ.update(_GIT_STALL | before | changes)
        if settings.model_endpoint or os.environ.get("HF_ENDPOINT") or uses_socks():
            # Xet has servers and an HTTP client of its own, so it can go around either.
            os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)
