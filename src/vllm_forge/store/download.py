"""Downloads that are checked by hash before anything can use them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry

from vllm_forge.errors import DownloadError
from vllm_forge.process import redact
from vllm_forge.reporter import Advance
from vllm_forge.store.cache import Store
from vllm_forge.store.digest import file_sha256

TIMEOUT = (15, 180)
"""Seconds to connect, and between bytes: a caching mirror is silent while it fetches a file."""
NETWORK_ADVICE = "Check the network and the proxy, ca_bundle and mirror settings, then run again."
_ATTEMPTS = 4


def session() -> requests.Session:
    retries = Retry(total=3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))
    client = requests.Session()
    for scheme in ("http://", "https://"):
        client.mount(scheme, HTTPAdapter(max_retries=retries))
    return client


def _is_supplied(store: Store, name: str, sha256: str) -> bool:
    return store.supply is not None and store.supply.files.get(name) == sha256


def is_downloaded(store: Store, name: str, sha256: str) -> bool:
    return _is_supplied(store, name, sha256) or store.has("downloads", [name, sha256])


def download(
    store: Store,
    name: str,
    sha256: str | Collection[str],
    locate: Callable[[], str],
    advance: Advance,
) -> Path:
    """The file with this hash, or one of these. `locate` is asked only if it has to be fetched."""
    allowed = [sha256] if isinstance(sha256, str) else sorted(sha256)
    if store.supply and _is_supplied(store, name, allowed[0]):
        path = store.supply.folder / name
        if not path.is_file() or file_sha256(path) != allowed[0]:
            raise DownloadError(f"The bundle's {name} is damaged.", "Copy the bundle again.")
        return path

    def make(folder: Path) -> None:
        store.need_network(name)
        url, part = locate(), folder.with_suffix(".part")  # outlives a run that is cut short
        for was_resumed in (True, False)[not part.exists() :]:
            try:
                _transfer(url, part, advance)
            except requests.RequestException as error:
                message = redact(f"Could not download {name}: {error}")
                raise DownloadError(message, NETWORK_ADVICE) from error
            if (found := file_sha256(part)) in allowed:
                part.rename(folder / name)
                return
            part.unlink()
            if not was_resumed:
                raise DownloadError(
                    redact(f"{url} has sha256 {found}, but {allowed[0]} is pinned."),
                    "The mirror or a proxy served other bytes. Try another mirror.",
                )

    return store.entry("downloads", [name, *allowed], make) / name


def _transfer(url: str, path: Path, advance: Advance) -> None:
    """Fetch `url`, going on from where a dropped connection or an earlier run left off."""
    with session() as client, path.open("ab") as file:
        for attempt in range(1, _ATTEMPTS + 1):
            headers = {"Accept-Encoding": "identity"}
            if file.tell():
                headers["Range"] = f"bytes={file.tell()}-"
            with client.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
                if file.tell() and response.status_code == requests.codes.range_not_satisfiable:
                    return  # nothing is missing
                response.raise_for_status()
                if response.status_code != requests.codes.partial_content:
                    file.seek(0)
                    file.truncate()
                total = file.tell() + int(response.headers.get("Content-Length", 0))
                try:
                    for block in response.iter_content(1 << 16):
                        file.write(block)
                        advance(file.tell(), max(total, file.tell()))
                    return
                except requests.RequestException:
                    if attempt == _ATTEMPTS:
                        raise
            time.sleep(0.25 * 2**attempt)
