"""HTTP with retries. requests is slow to import, so import this only once the network is needed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry
from urllib3.exceptions import InvalidHeader

from vllm_forge.errors import DownloadError
from vllm_forge.reporter import WAITS, Advance
from vllm_forge.store.deadline import TooSlow, within

HEADERS = {"User-Agent": f"vllm-forge/{version('vllm-forge')}"}
"""Some mirrors refuse the name that requests sends."""
LONGEST_PAUSE = 30.0
"""Seconds between two attempts, whatever a server asks for."""
_ATTEMPTS = 4
_BUSY = (429, 500, 502, 503, 504)
_BLOCK = 1 << 16
_PAGE_BYTES = 1 << 28


def _pause(why: str, attempt: int, asked: float = 0) -> None:
    seconds = min(asked or 0.25 * 2**attempt, LONGEST_PAUSE)
    WAITS.warning(f"{why}; attempt {attempt + 1} of {_ATTEMPTS} follows in {seconds:.1f} seconds")
    time.sleep(seconds)


def _blocks(response: requests.Response, wait: Callable[..., Any]) -> Iterator[bytes]:
    return iter(partial(wait, partial(next, response.iter_content(_BLOCK), b"")), b"")


class _Retrying(HTTPAdapter):
    """urllib3 would obey Retry-After for hours, and in silence."""

    def __init__(self, pulse: Callable[[], None]) -> None:
        retries = Retry(total=_ATTEMPTS - 1, backoff_factor=0.5, respect_retry_after_header=False)
        super().__init__(max_retries=retries)
        self._pulse = pulse

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> Any:
        (connect, seconds), host = kwargs["timeout"], urlsplit(str(request.url)).hostname or ""
        wait: Callable[..., Any] = partial(within, seconds, host, pulse=self._pulse)
        kwargs["timeout"] = connect, 2 * seconds  # it only ends a wait that we have left
        for attempt in range(1, _ATTEMPTS + 1):
            response = wait(partial(super().send, request, *args, **kwargs))
            if response.status_code not in _BUSY or attempt == _ATTEMPTS:
                break
            response.close()
            why, asked = f"{host} answers {response.status_code}", 0.0
            with suppress(InvalidHeader, ValueError, OverflowError):
                asked = Retry().parse_retry_after(response.headers.get("Retry-After", ""))
            _pause(why + (f" and asks for {asked:.0f} seconds" if asked else ""), attempt, asked)
        if not kwargs["stream"]:
            page = bytearray()
            for block in _blocks(response, wait):
                page += block
                if len(page) > _PAGE_BYTES:
                    raise DownloadError(
                        f"{host} sent a page of over 256 MiB.", "Check the address."
                    )
            response._content = bytes(page)
        return response


def session(pulse: Callable[[], None] = lambda: None) -> requests.Session:
    client = requests.Session()
    client.headers.update(HEADERS)
    for scheme in ("http://", "https://"):
        client.mount(scheme, _Retrying(pulse))
    return client


def transfer(url: str, path: Path, advance: Advance, timeout: tuple[int, int]) -> None:
    """Fetch `url`, going on from where a dropped connection or an earlier run left off."""
    total = 0

    def report() -> None:
        advance(file.tell(), max(total, file.tell()))

    host = urlsplit(url).hostname or ""
    with session(report) as client, path.open("ab") as file:
        for attempt in range(1, _ATTEMPTS + 1):
            headers, began = {"Accept-Encoding": "identity"}, False
            if file.tell():
                headers["Range"] = f"bytes={file.tell()}-"
            try:
                # Not closed after a stall: that would wait for the read that we have left.
                response = client.get(url, headers=headers, stream=True, timeout=timeout)
                if file.tell() and response.status_code == requests.codes.range_not_satisfiable:
                    return  # nothing is missing
                response.raise_for_status()
                if response.status_code != requests.codes.partial_content:
                    file.seek(0)
                    file.truncate()
                length = response.headers.get("Content-Length", "")
                total, began = file.tell() + (int(length) if length.isdecimal() else 0), True
                for block in _blocks(response, partial(within, timeout[1], host, pulse=report)):
                    file.write(block)
                    report()
                return
            except (requests.RequestException, TooSlow) as error:
                stalled = isinstance(error, TooSlow)
                if attempt == _ATTEMPTS or not (began or stalled):
                    raise
                what = "stalled" if stalled else "broke off"
                _pause(f"the download from {host} {what}", attempt)
