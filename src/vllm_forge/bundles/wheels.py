"""Download the wheels of a lock for another machine."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

from packaging import tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from vllm_forge.context import Context
from vllm_forge.envs import uv
from vllm_forge.errors import DownloadError
from vllm_forge.network import indexes
from vllm_forge.settings import VENDOR_INDEXES
from vllm_forge.sources import listing
from vllm_forge.store.download import NETWORK_ADVICE, download

_OLDER_NAMES = ("manylinux2014", "manylinux2010", "manylinux1", "linux")


def preference(python: str, arch: str, glibc: str) -> dict[tags.Tag, int]:
    """The rank of each tag that such a machine installs; the best is 0."""
    numbered = (f"manylinux_2_{minor}" for minor in range(Version(glibc).minor, 4, -1))
    platforms = [f"{name}_{arch}" for name in (*numbered, *_OLDER_NAMES)]
    version, name = Version(python).release, "cp" + python.replace(".", "")
    usable = [
        *tags.cpython_tags(version, [name], platforms),
        *tags.compatible_tags(version, name, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(dict.fromkeys(usable))}


def fetch(ctx: Context, lock: str, python: str, arch: str, glibc: str) -> list[Path]:
    ranks, private = preference(python, arch, glibc), ctx.store.private_wheels.keys()
    pins = {name: pin for name, pin in uv.pins(lock).items() if private.isdisjoint(pin.hashes)}
    main, torch = indexes.main_index(ctx.settings), uv.torch_index(ctx) if "torch" in pins else None
    makers = (uv.vendor_index(ctx, name) for name, sign in VENDOR_INDEXES.items() if sign in pins)
    vendors, abandoned = [url for index in makers for url in uv.with_nightly(index, lock)], False

    def rank(file: listing.Listed) -> int | None:
        offered = parse_wheel_filename(file.name)[3] if file.name.endswith(".whl") else ()
        return min((ranks[tag] for tag in offered if tag in ranks), default=None)

    def heed_interruption(*_: int) -> None:
        if abandoned:
            raise KeyboardInterrupt

    def choose(name: str) -> listing.Listed:
        pin = pins[name]
        places = (torch if name in uv.TORCH_FAMILY else None, main, *vendors)
        for index in filter(None, places):
            fitting = [
                (place, file.name, file)
                for file in listing.files(ctx, index, name)
                if file.version == Version(pin.version) and file.sha256 in (None, *pin.hashes)
                if (place := rank(file)) is not None
            ]
            if fitting:
                return min(fitting, key=lambda row: row[:2])[2]
        raise DownloadError(
            f"No index has a wheel of {name} {pin.version} for Python {python} on {arch}.",
            NETWORK_ADVICE,
        )

    def get(name: str) -> Path:
        if url := pins[name].url:
            file = unquote(url.rpartition("/")[2])
            return download(ctx.store, file, pins[name].hashes, lambda: url, heed_interruption)
        best = choose(name)
        hashes = best.sha256 or pins[name].hashes
        return download(ctx.store, best.name, hashes, lambda: best.url, heed_interruption)

    found: list[Path] = []
    with ctx.reporter.bar("wheels", "steps") as advance:
        pool = ThreadPoolExecutor(4)
        try:
            for path in pool.map(get, pins):
                found.append(path)
                advance(len(found), len(pins))
        finally:
            abandoned = True
            pool.shutdown(cancel_futures=True)
    return found
