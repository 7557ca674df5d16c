"""Downloads that are checked by hash before anything can use them."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from vllm_forge.errors import DownloadError
from vllm_forge.reporter import Advance
from vllm_forge.store.cache import Store
from vllm_forge.store.digest import file_sha256

TIMEOUT = (15, 180)
"""Seconds to connect, and for each 64 KiB: a caching mirror is silent while it fetches a file."""
NETWORK_ADVICE = "Check the network and the proxy, ca_bundle and mirror settings, then run again."
STATUS_ADVICE = {
    401: "Put the user name and password in the address, or in ~/.netrc.",
    403: "A 403 can mean that a proxy blocks this address, that the mirror limits your requests or "
    "lacks the file, or that it wants a password. Try another mirror, or ask who runs this one.",
    429: "The server limits your requests. Run the same command later, or try another mirror.",
}


def advice_for(error: Exception) -> str:
    from requests.exceptions import InvalidURL

    if isinstance(error, InvalidURL):
        return "Check the address. In a password, write / as %2F, ? as %3F and # as %23."
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return STATUS_ADVICE.get(status, NETWORK_ADVICE)


def _second_name(name: str, sha256: str) -> str:
    return f"{sha256[:12]}.{name}"


def name_for_bundle(paths: Iterable[Path]) -> dict[str, tuple[Path, str]]:
    """Each with its hash. conda gives some packages one file name on all architectures."""
    named: dict[str, tuple[Path, str]] = {}
    for path in dict.fromkeys(paths):
        sha256 = file_sha256(path)
        if named.setdefault(path.name, (path, sha256))[1] != sha256:
            named[_second_name(path.name, sha256)] = path, sha256
    return named


def _supplied(store: Store, name: str, sha256: str) -> Path | None:
    for held in (name, _second_name(name, sha256)):
        if store.bundle and store.bundle.files.get(held) == sha256:
            return store.bundle.folder / held
    return None


def is_downloaded(store: Store, name: str, sha256: str) -> bool:
    return bool(_supplied(store, name, sha256)) or store.has("downloads", [name, sha256])


def transfer(name: str, url: str, path: Path, advance: Advance) -> None:
    from requests import RequestException

    from vllm_forge.store import http

    try:
        http.transfer(url, path, advance, TIMEOUT)
    except RequestException as error:
        raise DownloadError(f"Could not download {name}: {error}", advice_for(error)) from error
    except DownloadError as error:
        raise DownloadError(f"Could not download {name}: {error}", error.advice) from error


def unpinned(store: Store, name: str, url: str, advance: Advance) -> Path:
    """A file whose hash nobody gives. `download` then finds it by the hash that it first had."""
    if known := store.recall(["sha256", url]):
        return download(store, name, known, lambda: url, advance)
    with store.scratch() as scratch:
        transfer(name, url, path := scratch / name, advance)
        sha256 = file_sha256(path)
        folder = store.entry("downloads", [name, sha256], lambda out: shutil.move(path, out / name))
    store.remember(["sha256", url], sha256)
    return folder / name


def download(
    store: Store,
    name: str,
    sha256: str | Collection[str],
    locate: Callable[[], str],
    advance: Advance,
) -> Path:
    """The file with this hash, or one of these. `locate` is asked only if it has to be fetched."""
    allowed = [sha256] if isinstance(sha256, str) else sorted(sha256)
    if path := _supplied(store, name, allowed[0]):
        if not path.is_file() or file_sha256(path) != allowed[0]:
            raise DownloadError(f"The bundle's {name} is damaged.", "Copy the bundle again.")
        return path

    def make(folder: Path) -> None:
        store.need_network(name)
        url, part = locate(), folder.with_suffix(".part")  # outlives a run that is cut short
        for was_resumed in (True, False)[not part.exists() :]:
            transfer(name, url, part, advance)
            if (found := file_sha256(part)) in allowed:
                part.rename(folder / name)
                return
            part.unlink()
            if not was_resumed:
                raise DownloadError(
                    f"{url} has sha256 {found}, but {allowed[0]} is pinned.",
                    "The mirror or a proxy served other bytes. Try another mirror.",
                )

    return store.entry("downloads", [name, *allowed], make) / name
