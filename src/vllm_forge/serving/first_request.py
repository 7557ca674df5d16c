"""The request that a new server has to answer before `serve` calls it ready."""

from __future__ import annotations

import hashlib
import re
import socket
import ssl
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from vllm_forge.context import Context
from vllm_forge.serving import client
from vllm_forge.serving.client import Client, NoChatTemplate, NotOffered
from vllm_forge.serving.endpoint import Endpoint

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_LISTEN_SECONDS = 30
"""The server says that it has started just before it listens."""


class _OwnServer(HTTPAdapter):
    """Reaches our own child: by its socket file if it has one, and by its very certificate."""

    def __init__(self, given: Namespace) -> None:
        super().__init__()
        self._given = given

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        path = self._given.uds

        def connect(connection: Any) -> socket.socket:
            (made := socket.socket(socket.AF_UNIX)).settimeout(connection.timeout)
            made.connect(path)
            return made

        if path:
            pool.ConnectionCls = type("Unix", (type(pool).ConnectionCls,), {"_new_conn": connect})
        return pool

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """The certificate is for the server's public name, which we may not be able to reach."""
        if name := self._given.ssl_certfile:
            first = _CERTIFICATE.findall(Path(name).read_text(encoding="latin-1"))[0]
            conn.assert_fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(first)).hexdigest()
            conn.cert_reqs = "CERT_NONE"


def _ask(asking: Client, kind: str | None) -> None:
    if kind:
        try:
            return asking.try_once(kind)
        except NoChatTemplate:  # an image can be sent only in a chat
            return asking.try_once("generation")
    for each in client.KINDS:
        with suppress(NotOffered):
            return asking.try_once(each)
    raise NotOffered("it takes no kind of request that we know")


def send(
    ctx: Context, url: str, key: str | None, given: Namespace, model: str, kind: str | None
) -> str | None:
    """Why there was no proper answer. Without `kind`, the first that the server offers will do."""
    if given.ssl_cert_reqs == str(int(ssl.CERT_REQUIRED)):
        ctx.reporter.warn("no request was tried, because the server wants a client's certificate")
        return None
    endpoint = Endpoint(url, key, _OwnServer(given))
    deadline = time.monotonic() + _LISTEN_SECONDS
    while time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            endpoint.request("models", seconds=_LISTEN_SECONDS)
            break
        time.sleep(0.05)
    try:
        _ask(Client(endpoint, model), kind)
    except client.FAILURES as error:
        return client.why(error)
    return None
