"""What a package index offers of a project, and getting those files."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from vllm_forge.context import Context
from vllm_forge.errors import DownloadError
from vllm_forge.matrix.schema import Archive
from vllm_forge.network import indexes
from vllm_forge.settings import FLAT
from vllm_forge.store import download
from vllm_forge.store.digest import file_sha256

_VARIANT = re.compile(r"(.*-(?:any|\w*linux[\w.]*))-([0-9a-z._]{1,16})\.whl")


@dataclass(frozen=True)
class Listed:
    name: str
    version: Version
    url: str
    sha256: str | None
    size: int
    yanked: bool = False
    variant: str = ""
    """The label that ends the name of a wheel for one kind of hardware. `name` is without it."""


def _of(project: str, rows: Iterable[tuple[str, str, str | None, int]]) -> Iterator[Listed]:
    for name, url, sha256, size in rows:
        labelled = _VARIANT.fullmatch(name)
        name, variant = (f"{labelled[1]}.whl", labelled[2]) if labelled else (name, "")
        with suppress(ValueError):  # an egg, an installer, or a name from before the standards
            parse = parse_wheel_filename if name.endswith(".whl") else parse_sdist_filename
            owner, version = parse(name)[:2]
            if owner == canonicalize_name(project) and "/" not in name:
                yield Listed(name, version, url, sha256, size, variant=variant)


def _read(index: str, project: str) -> list[Listed]:
    # Slow to import, and a build with nothing to do asks no index.
    import pypi_simple
    import requests

    from vllm_forge.store import http

    try:
        with http.session() as session:
            if index.startswith(FLAT):
                response = session.get(index.removeprefix(FLAT), timeout=download.TIMEOUT)
                response.raise_for_status()
                page = pypi_simple.ProjectPage.from_response(response, project)
            else:
                client = pypi_simple.PyPISimple(index, session=session)
                page = client.get_project_page(project, download.TIMEOUT)
    except pypi_simple.NoSuchProjectError:
        return []
    except (
        requests.RequestException,
        pypi_simple.UnsupportedContentTypeError,
        ValueError,
    ) as error:
        message = f"Could not read the package index at {index}: {error}"
        raise DownloadError(message, download.advice_for(error)) from error
    rows = ((p.filename, p.url, p.digests.get("sha256"), p.size or 0) for p in page.packages)
    yanked = {package.filename for package in page.packages if package.is_yanked}
    return [
        replace(each, yanked=not each.variant and each.name in yanked)
        for each in _of(project, rows)
    ]


def files(ctx: Context, index: str, project: str) -> list[Listed]:
    """A bundle stands for every index."""
    if bundle := ctx.store.bundle:
        return list(_of(project, ((name, "", sha256, 0) for name, sha256 in bundle.files.items())))
    ctx.store.need_network(f"the index's list of {project}")
    return _read(index, project)


def final_releases(ctx: Context, index: str, project: str) -> list[Version]:
    """Those that have a source archive, the oldest first."""
    sources = (f for f in files(ctx, index, project) if f.name.endswith(".tar.gz") and not f.yanked)
    return sorted({file.version for file in sources if not file.version.is_prerelease})


def _missing(ctx: Context, what: str) -> DownloadError:
    ctx.store.need_network(what)
    return DownloadError(
        f"The package index at {indexes.main_index(ctx.settings)} does not have {what}.",
        "A mirror may lag, or keep wheels only. Set VLLM_FORGE_INDEX_URL to one that has it.",
    )


def _pinned(ctx: Context, file: Listed) -> Archive:
    """Some indexes are plain lists of files. Then the hash is that of what arrives over TLS."""
    if file.sha256:
        return Archive(file=file.name, sha256=file.sha256, size=file.size, url=file.url)
    ctx.reporter.warn(f"the index gives no hash for {file.name}, so we record that of the download")
    with ctx.reporter.bar(file.name, "bytes") as advance:
        path = download.unpinned(ctx.store, file.name, file.url, advance)
    return Archive(file=file.name, sha256=file_sha256(path), size=path.stat().st_size, url=file.url)


def first(
    ctx: Context,
    key: object,
    project: str,
    places: Iterable[tuple[str, str]],
    suits: Callable[[Listed], bool],
) -> Archive | None:
    """From the first of these indexes, each with a variant's label, that has a file that suits.

    Offline, it is the one that was found under `key` before.
    """
    if ctx.store.offline and not ctx.store.bundle:
        return Archive.model_validate_json(known) if (known := ctx.store.recall(key)) else None
    for index, variant in places:
        for file in files(ctx, index, project):
            if file.variant == variant and not file.yanked and suits(file):
                ctx.store.remember(key, (found := _pinned(ctx, file)).model_dump_json())
                return found
    return None


def is_remembered(ctx: Context, project: str, version: str) -> bool:
    """Whether `published` answers for it offline."""
    return ctx.store.recall([project, str(Version(version))]) is not None


def published(
    ctx: Context, project: str, version: str, other_index: Callable[[], str | None] = lambda: None
) -> tuple[Archive, list[Archive]]:
    """The source archive and the wheels of a release that we do not list, by the index's hashes.

    If the main index lacks the source, `other_index` may have it.
    """
    key = [project, str(Version(version))]
    if ctx.store.offline and not ctx.store.bundle and (known := ctx.store.recall(key)):
        found = [Archive.model_validate(item) for item in json.loads(known)]
    else:
        found = [
            Archive(file=item.name, sha256=item.sha256, size=item.size)
            for item in files(ctx, indexes.main_index(ctx.settings), project)
            if item.version == Version(version) and item.sha256 and not item.variant
        ]

    def is_source(file: Listed) -> bool:
        return file.version == Version(version) and file.name.endswith(".tar.gz")

    source = next((file for file in found if file.file.endswith(".tar.gz")), None)
    if source is None and (index := other_index()):
        source = first(ctx, [*key, index], project, [(index, "")], is_source)
    if source is None:
        raise _missing(ctx, f"the source of {project} {version} with its hash")
    wheels = [file for file in found if file.file.endswith(".whl")]
    ctx.store.remember(key, json.dumps([file.model_dump() for file in (source, *wheels)]))
    return source, wheels


def fetch(ctx: Context, project: str, archive: Archive) -> Path:
    def locate() -> str:
        if archive.url:
            return archive.url
        for item in files(ctx, indexes.main_index(ctx.settings), project):
            if item.name == archive.file and not item.variant:
                return item.url
        raise _missing(ctx, archive.file)

    with ctx.reporter.bar(archive.file, "bytes") as advance:
        return download.download(ctx.store, archive.file, archive.sha256, locate, advance)
