"""Get a release's files from a package index, and unpack a source archive."""

from __future__ import annotations

import lzma
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

import requests
from packaging.version import InvalidVersion, Version
from pypi_simple import (
    DistributionPackage,
    NoSuchProjectError,
    PyPISimple,
    UnsupportedContentTypeError,
)

from vllm_forge import indexes
from vllm_forge.context import Context
from vllm_forge.errors import DownloadError, HostError, RequestError
from vllm_forge.matrix.schema import Archive
from vllm_forge.process import redact
from vllm_forge.store import download


def listing(index: str, project: str) -> list[DistributionPackage]:
    try:
        with PyPISimple(index, session=download.session()) as client:
            return client.get_project_page(project, timeout=download.TIMEOUT).packages
    except NoSuchProjectError:
        return []
    except (requests.RequestException, UnsupportedContentTypeError, ValueError) as error:
        message = redact(f"Could not read the package index at {index}: {error}")
        raise DownloadError(message, download.NETWORK_ADVICE) from error


def _missing(index: str, what: str) -> DownloadError:
    return DownloadError(
        redact(f"The package index at {index} does not have {what}."),
        "A mirror may lag, or keep wheels only. Set VLLM_FORGE_INDEX_URL to one that has it.",
    )


def published(ctx: Context, project: str, version: str) -> tuple[Archive, list[Archive]]:
    """The source archive and the wheels of a release that we do not list, by the index's hashes."""

    def is_wanted(package: DistributionPackage) -> bool:
        try:
            return (
                Version(package.version or "") == Version(version) and "sha256" in package.digests
            )
        except InvalidVersion:
            return False

    index = indexes.main_index(ctx.settings)
    files = [
        Archive(file=Path(item.filename).name, sha256=item.digests["sha256"], size=item.size or 0)
        for item in filter(is_wanted, listing(index, project))
    ]
    source = next((file for file in files if file.file.endswith(".tar.gz")), None)
    if source is None:
        raise _missing(index, f"the source of {project} {version} with its hash")
    return source, [file for file in files if file.file.endswith(".whl")]


def fetch(ctx: Context, project: str, archive: Archive) -> Path:
    def locate() -> str:
        index = indexes.main_index(ctx.settings)
        for package in listing(index, project):
            if package.filename == archive.file:
                return package.url
        raise _missing(index, archive.file)

    with ctx.reporter.bar(archive.file, "bytes") as advance:
        return download.download(ctx.store, archive.file, archive.sha256, locate, advance)


def is_archive(path: Path) -> bool:
    return tarfile.is_tarfile(path) or zipfile.is_zipfile(path)


def unpack(archive: Path, tree: Path) -> None:
    """Unpack into `tree`, without a single top folder. Nothing is written outside its parent."""
    if not hasattr(tarfile, "data_filter"):
        raise HostError(
            "This Python cannot unpack archives safely.",
            "Run vllm-forge with Python 3.10.12, 3.11.4 or a later one.",
        )
    unpacked = tree.with_name("unpacked")
    unpacked.mkdir()
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                tar.extractall(unpacked, filter="data")
        else:
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(unpacked)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, lzma.LZMAError, zlib.error) as error:
        raise RequestError(
            f"Cannot unpack {archive}: {error}.", "Download or make the archive again."
        ) from error
    # macOS adds a hidden file beside each folder of a tar, and a folder of them to a zip.
    tops = [path for path in unpacked.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    (tops[0] if len(tops) == 1 and tops[0].is_dir() else unpacked).rename(tree)
    shutil.rmtree(unpacked, ignore_errors=True)
