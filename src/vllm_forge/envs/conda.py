"""Environments of conda packages, made from a lock. No conda has to be installed."""

from __future__ import annotations

import inspect
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.errors import DownloadError, HostError
from vllm_forge.matrix.schema import CondaLock, CondaPackage
from vllm_forge.network import indexes
from vllm_forge.store import inventory
from vllm_forge.store.download import NETWORK_ADVICE, download, is_downloaded

_CHILD = (sys.executable, "-m", "vllm_forge.envs.rattler_child")
OLDEST_HOST_GLIBC = "2.28"


def download_all(ctx: Context, lock: CondaLock, label: str) -> list[Path]:
    channel = cache(lambda: indexes.conda_channel(ctx.settings))
    fallback, failed = ctx.settings.conda_fallback, threading.Event()
    total = sum(p.size for p in lock.packages if not is_downloaded(ctx.store, p.file, p.sha256))
    received = dict.fromkeys((package.file for package in lock.packages), 0)
    abandoned = False

    with ctx.reporter.bar(label, "bytes") as advance:

        def fetch(package: CondaPackage) -> Path:
            def count(done: int, _: int) -> None:
                if abandoned:
                    raise KeyboardInterrupt
                received[package.file] = done
                advance(sum(received.values()), total)

            def get(other: str | None) -> Path:
                def locate() -> str:
                    return f"{(other or channel()).rstrip('/')}/{package.subdir}/{package.file}"

                return download(ctx.store, package.file, package.sha256, locate, count)

            # Once the channel has failed, the other packages do not wait for it first.
            first, second = (fallback, None) if failed.is_set() else (None, fallback)
            try:
                return get(first)
            except DownloadError as error:
                if not fallback or ctx.store.offline:
                    raise
                ctx.reporter.warn(f"trying the other conda mirror. {error.message}")
                failed.set()
                return get(second)

        pool = ThreadPoolExecutor(4)
        try:
            return list(pool.map(fetch, lock.packages))
        finally:
            abandoned = True
            pool.shutdown(cancel_futures=True)


def _looks_whole(folder: Path, lock: CondaLock) -> bool:
    """Whether every package has its files, and none of them has been emptied."""
    try:
        for package in lock.packages:
            name = package.file.removesuffix(".conda").removesuffix(".tar.bz2")
            record = json.loads((folder / f"conda-meta/{name}.json").read_bytes())
            for file in record["paths_data"]["paths"]:
                path = folder / file["_path"]
                if file.get("size_in_bytes") and path.suffix != ".pyc" and not path.lstat().st_size:
                    return False
    except (OSError, ValueError):
        return False
    return True


def _forget_damaged_records(folder: Path) -> None:
    """py-rattler stops at one that it cannot read."""
    for record in folder.glob("conda-meta/*.json"):
        try:
            json.loads(record.read_bytes())
        except ValueError:
            record.unlink()


def prefix(
    ctx: Context,
    lock: CondaLock,
    label: str,
    finish: Callable[[Path], None] | None = None,
    outside: Path | None = None,
) -> Path:
    """An environment with exactly the locked packages; `finish` adjusts a new one.

    It is in the cache, unless `outside` names a folder for it. There, one that is unfinished or
    damaged is installed again in place, and files that belong to no package stay.
    """

    def make(folder: Path) -> None:
        # Downloading is ours: py-rattler neither retries nor keeps passwords out of its errors.
        archives = download_all(ctx, lock, label)
        # Its package cache is thrown away, since it would install from a damaged one in silence.
        with ctx.store.scratch() as packages:
            ctx.run(
                [*_CHILD, "install", folder, packages, *archives],
                Failure(HostError, f"Could not install the {label}.", "Check the cache's disk."),
                env=process.toolkit_environment(),
            )
        if finish:
            finish(folder)

    if outside:
        before = inventory.read(outside)
        altered = inventory.changes(outside, before)[0] if before else []
        if altered:
            ctx.reporter.warn(f"installing the {label} again: {outside / altered[0]} has changed")
        if altered or not _looks_whole(outside, lock):
            _forget_damaged_records(outside)
            make(outside)
        elif before or not os.access(outside, os.W_OK):
            return outside
        elif finish:  # a kill may have come just before it
            finish(outside)
        inventory.take(outside).save(outside)
        return outside
    inputs = [package.sha256 for package in lock.packages]
    inputs += [inspect.getsource(finish)] if finish else []
    return ctx.store.entry("conda", inputs, make, environment=True)


def extract(ctx: Context, lock: CondaLock, package: CondaPackage, folder: Path) -> None:
    """With its `info` folder, which an environment leaves out."""
    (archive,) = download_all(ctx, lock.model_copy(update={"packages": (package,)}), package.name)
    failure = Failure(HostError, f"Could not unpack {package.file}.", "Check the cache's disk.")
    ctx.run([*_CHILD, "extract", archive, folder], failure, env=process.toolkit_environment())


def solve(ctx: Context, lock: CondaLock) -> CondaLock:
    """`lock` with its packages chosen anew from its specs."""
    with ctx.store.scratch() as scratch:
        out = scratch / "packages.json"
        ctx.run(
            [*_CHILD, "solve", out, lock.subdir, lock.glibc, *lock.specs],
            Failure(DownloadError, f"Could not solve {' '.join(lock.specs)}.", NETWORK_ADVICE),
            env=process.toolkit_environment(network=True)
            | {"CHANNEL": indexes.conda_channel(ctx.settings)},
        )
        found = [CondaPackage.model_validate(item) for item in json.loads(out.read_bytes())]
    kept = sorted((p for p in found if p.name not in lock.without), key=lambda p: p.name)
    return lock.model_copy(update={"packages": tuple(kept)})
