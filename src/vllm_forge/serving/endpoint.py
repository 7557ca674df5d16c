"""Reach a server's OpenAI API, and tell apart the ways in which that goes wrong."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from vllm_forge.errors import RequestError
from vllm_forge.store.deadline import TooSlow, within
from vllm_forge.store.http import HEADERS

LIST_SECONDS = 30.0
_CONNECT_SECONDS = 10
_MOST_BYTES = 8 << 20
_GATEWAY = (502, 503, 504)
_FORWARDING = "Check that the server is up, and that the forward leads to its host and port."


class TooLarge(Exception):
    pass


class Problem(Exception):
    def __init__(self, kind: str, message: str, advice: str) -> None:
        self.kind, self.message, self.advice = kind, message, advice


@dataclass(frozen=True)
class Upload:
    """A request's body as a form with one file."""

    fields: dict[str, Any]
    file: tuple[str, bytes, str]
    """Its name, content and type."""


@dataclass
class Endpoint:
    base: str
    """Ends in /v1."""
    key: str | None
    direct: HTTPAdapter | None = None
    """For a server that is our own child. No proxy is used for that."""

    def request(
        self, path: str, body: object = None, *, seconds: float, most: int = _MOST_BYTES
    ) -> requests.Response:
        """The whole answer has `seconds` and `most` bytes. `elapsed` ends at its first byte.

        A redirect is not followed: it leads to a login page, or takes the key elsewhere.
        """

        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {self.key}"
            return request

        sent: dict[str, Any] = {"json": body}
        if isinstance(body, Upload):
            sent = {"data": body.fields, "files": {"file": body.file}}
        host = urlsplit(self.base).hostname or ""

        def get() -> requests.Response:
            session, began, content = requests.Session(), time.monotonic(), bytearray()
            is_local = re.fullmatch(r"localhost|127\.[\d.]+|::1", host)
            session.trust_env = not (is_local or self.direct)  # a proxy cannot reach our loopback
            if self.direct:
                session.mount(self.base, self.direct)
            with (
                session,
                session.request(
                    "GET" if body is None else "POST",
                    f"{self.base}/{path}",
                    headers=HEADERS | {"Accept-Encoding": "identity"},
                    auth=sign if self.key else None,
                    timeout=(_CONNECT_SECONDS, seconds + 2),
                    allow_redirects=False,
                    stream=True,
                    **sent,
                ) as response,
            ):
                while part := response.raw.read1(1 << 16, decode_content=True):
                    if not content:
                        response.elapsed = timedelta(seconds=time.monotonic() - began)
                    content += part
                    if len(content) > most:
                        raise TooLarge(f"{host} sent more than {most} bytes in one answer.")
            response._content = bytes(content)
            return response

        try:
            return within(seconds, host, get)
        except TooSlow as error:
            raise requests.ReadTimeout(error.message) from error
        except urllib3.exceptions.HTTPError as error:
            raise requests.ConnectionError(error) from error


def parse(url: str, key: str | None) -> Endpoint:
    """With or without /v1, or with the whole path of a request."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.username:
        raise RequestError(
            "That is not an http or https address without a password.",
            "Write it as http://127.0.0.1:8000, and give a key in VLLM_API_KEY.",
        )
    path = re.sub(
        r"/v1(/models|(/chat)?/completions|/embeddings|/rerank|/audio/\w+)?$",
        "",
        parts.path.rstrip("/"),
    )
    return Endpoint(f"{parts.scheme}://{parts.netloc}{path}/v1", key)


def _names(response: requests.Response) -> list[str]:
    try:
        listed: Any = response.json()
        return [str(model["id"]) for model in listed["data"]] if response.ok else []
    except (LookupError, TypeError, ValueError):
        return []


def _shorter(endpoint: Endpoint) -> Iterator[Endpoint]:
    parts = urlsplit(endpoint.base)
    steps = parts.path.split("/")[:-1]
    for length in range(len(steps) - 1, 0, -1):
        yield Endpoint(
            parts._replace(path="/".join([*steps[:length], "v1"])).geturl(), endpoint.key
        )


def _no_answer(endpoint: Endpoint, error: requests.RequestException) -> Problem:
    where = urlsplit(endpoint.base).netloc
    if isinstance(error, requests.exceptions.SSLError):
        advice = "Use http if it has no TLS, or set VLLM_FORGE_CA_BUNDLE for a private authority."
        return Problem("tls", f"TLS with {where} failed: {error}", advice)
    if isinstance(error, requests.ReadTimeout) or "Connection aborted" in str(error):
        message = f"{where} takes the connection and gives no answer, as a forwarded port does "
        return Problem("forwarded-port", message + "with no server behind it.", _FORWARDING)
    return Problem(
        "unreachable",
        f"Nothing answers at {where}.",
        "Check the host and port, and that the server has started. "
        "One that listens on 127.0.0.1 can be reached from its own host or container alone.",
    )


def _models(endpoint: Endpoint) -> list[str]:
    response = endpoint.request("models", seconds=LIST_SECONDS)
    status = response.status_code
    if names := _names(response):
        return names
    if status in (401, 403):
        kind, what = ("wrong-key", "refuses this") if endpoint.key else ("missing-key", "needs an")
        advice = "Set VLLM_API_KEY to the key that the server was started with."
        if status == requests.codes.forbidden:
            advice = f"vLLM answers 401 to a bad key, so check any proxy or firewall. {advice}"
            raise Problem(kind, "The server, or a proxy before it, refuses access (403).", advice)
        raise Problem(kind, f"The server {what} API key ({status}).", advice)
    if status in _GATEWAY:
        message = f"A proxy or a forwarded port answers {status}: it reaches no server."
        raise Problem("forwarded-port", message, _FORWARDING)
    for other in _shorter(endpoint):
        answer = other.request("models", seconds=LIST_SECONDS)
        if _names(answer) or answer.status_code == requests.codes.unauthorized:
            raise Problem(
                "wrong-path", f"There is no API at {endpoint.base}.", f"Use {other.base}."
            )
    what = "a redirect" if response.is_redirect else response.headers.get("Content-Type", "nothing")
    raise Problem(
        "not-the-server",
        f"{endpoint.base}/models answers {status} with {what}, and no list of models.",
        "Another program has this port, or a proxy wants a login or a longer path.",
    )


def choose_model(endpoint: Endpoint, wanted: str | None) -> str:
    try:
        names = _models(endpoint)
    except requests.RequestException as error:
        raise _no_answer(endpoint, error) from error
    except TooLarge as error:
        message = f"{endpoint.base}/models gives no list of models: {error}"
        advice = "Check that no other program has this port, and any proxy before the server."
        raise Problem("not-the-server", message, advice) from error
    if wanted and wanted not in names:
        served = ", ".join(map(repr, names))
        raise Problem("wrong-model", f"The server has no model {wanted}.", f"It has: {served}.")
    return wanted or names[0]
