"""Get a release's source archive from the package index, and unpack it."""

from __future__ import annotations

import lzma
import shutil
import tarfile
import zlib
from pathlib import Path

import requests
from pypi_simple import NoSuchProjectError, PyPISimple, UnsupportedContentTypeError

from vllm_forge import indexes
from vllm_forge.context import Context
from vllm_forge.errors import DownloadError, HostError, RequestError
from vllm_forge.matrix.schema import Archive
from vllm_forge.process import redact
from vllm_forge.store import download


def _locate(index: str, project: str, file: str) -> str:
    try:
        with PyPISimple(index, session=download.session()) as client:
            packages = client.get_project_page(project, timeout=download.TIMEOUT).packages
    except NoSuchProjectError:
        packages = []
    except (requests.RequestException, UnsupportedContentTypeError, ValueError) as error:
        message = redact(f"Could not read the package index at {index}: {error}")
        raise DownloadError(message, download.NETWORK_ADVICE) from error
    for package in packages:
        if package.filename == file:
            return package.url
    raise DownloadError(
        redact(f"The package index at {index} does not have {file}."),
        "A mirror may lag, or keep wheels only. Set VLLM_FORGE_INDEX_URL to one that has it.",
    )


def fetch(ctx: Context, project: str, archive: Archive) -> Path:
    def locate() -> str:
        return _locate(indexes.main_index(ctx.settings), project, archive.file)

    with ctx.reporter.bar(archive.file, "bytes") as advance:
        return download.download(ctx.store, archive.file, archive.sha256, locate, advance)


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
        with tarfile.open(archive) as tar:
            tar.extractall(unpacked, filter="data")
    except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise RequestError(
            f"Cannot unpack {archive}: {error}.", "Download or make the archive again."
        ) from error
    # macOS's tar adds a hidden file beside each folder.
    tops = [path for path in unpacked.iterdir() if not path.name.startswith(".")]
    (tops[0] if len(tops) == 1 and tops[0].is_dir() else unpacked).rename(tree)
    shutil.rmtree(unpacked, ignore_errors=True)
