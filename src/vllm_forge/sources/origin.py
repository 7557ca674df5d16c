"""Where a project's source comes from: an index's archive, or the user's folder, archive or git."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_forge.context import Context
from vllm_forge.errors import RequestError
from vllm_forge.matrix import options
from vllm_forge.matrix.schema import Archive
from vllm_forge.redaction import redact
from vllm_forge.sources import archive, git, listing, scm, snapshot
from vllm_forge.sources.names import is_utf8, readable
from vllm_forge.sources.selection import Selection
from vllm_forge.sources.snapshot import Walk
from vllm_forge.sources.tree import Source
from vllm_forge.store.digest import file_sha256, value_sha256

_RESTATED = re.compile(r"PKG-INFO|setup\.cfg|\.git_archival\.txt|vllm(_ascend)?/_version\.py")
"""These differ between an archive and a checkout of the same code."""


@dataclass(frozen=True)
class Revision:
    commit: str
    clean: bool


@dataclass(frozen=True)
class Origin:
    project: str
    name: str
    sha256: str
    archive: Archive | None = None
    snapshot: Path | None = None
    """Our copy of the user's own source."""
    version: Version | None = None
    """The release that the user's source starts from, if it tells."""
    revision: Revision | None = None
    """Of a checkout or a git URL. It is only recorded, and is no input of a wheel."""
    links: tuple[tuple[str, str], ...] = ()
    """As `Source.links`."""

    def fetch(self, ctx: Context) -> Source:
        if self.archive:
            return Source(listing.fetch(ctx, self.project, self.archive), self.sha256)
        assert self.snapshot is not None
        # `sha256` would not do as the key: it leaves out modes and a few files.
        return Source(self.snapshot, self.snapshot.name, self.links)


def released(project: str, file: Archive) -> Origin:
    return Origin(project, file.file, file.sha256, archive=file)


def _release(text: str | None) -> Version | None:
    """None for a development version too, which is setuptools-scm's guess at a later release."""
    try:
        version = Version(text or "")
    except InvalidVersion:
        return None
    return None if version.is_devrelease else Version(version.public)


def _stated_version(folder: Path) -> str | None:
    info = folder / "PKG-INFO"
    text = info.read_text(encoding="utf-8-sig", errors="replace") if info.is_file() else ""
    found = re.search(r"(?m)^Version: *(\S+)", text)
    return found[1] if found else None


def _on_disk(ctx: Context, folder: Path, shown: str) -> tuple[Walk, str | None, Revision | None]:
    selection = Selection(folder, is_checkout=(folder / ".git").exists())
    walk = Walk(folder, shown, ctx.store.root, on_disk=True, selection=selection)
    if not selection.is_checkout:
        return walk, None, None
    if absent := git.not_checked_out(folder):
        ctx.reporter.warn(
            f"{shown} is a sparse checkout, so it is built without {len(absent):,} of its files, "
            f"such as {readable(absent[0])}. `git sparse-checkout disable` brings them back."
        )
    if not (head := git.commit_of(folder, "HEAD")):
        return walk, None, None
    tag = scm.nearest_tag(folder / ".git", head)
    return walk, tag, Revision(head, git.is_clean(folder, walk.ours))


def _locate(
    ctx: Context, project: str, text: str, option: str
) -> tuple[str, Walk, str | None, Revision | None]:
    """A name for the source, its files, and from git its nearest tag and its commit."""
    shown = readable(redact(text))

    def recognised(folder: Path) -> Path:
        for marker in ("setup.py", f"{project.replace('-', '_')}/__init__.py"):
            if not (folder / marker).is_file():
                raise RequestError(
                    f"{shown} is not the source of {project}: it has no {marker}.",
                    f"Give {option} the top of that source.",
                )
        return folder

    def files_of(made: Path, is_from_git: bool) -> Walk:
        tree = recognised(made / "tree")
        return Walk(tree, shown, ctx.store.root, selection=None if is_from_git else Selection(tree))

    if address := git.parse(text):
        repository, commit = git.fetch(ctx, address)
        made = ctx.store.entry(
            "unpacked", commit, lambda out: git.export(ctx, repository, commit, out / "tree")
        )
        tag = scm.nearest_tag(repository, commit)
        return f"{address.name}@{commit}", files_of(made, True), tag, Revision(commit, clean=True)
    path = options.user_path(text)
    if path.is_dir():
        return path.resolve().name, *_on_disk(ctx, recognised(path), shown)
    if not path.is_file() or path.suffix == ".whl":
        raise RequestError(
            f"{shown} is not a source folder, a tar or zip archive, or a git URL.",
            f"Check {option}.",
        )
    made = ctx.store.entry(
        "unpacked", file_sha256(path), lambda out: archive.unpack(path, out / "tree")
    )
    return path.name, files_of(made, archive.is_from_git(path)), None, None


def own(ctx: Context, project: str, text: str, option: str) -> Origin:
    """The source is only read. The same files give the same hash, however they were given."""
    name, walk, tag, revision = _locate(ctx, project, text, option)
    package = f"{project.replace('-', '_')}/"
    for file in walk.files:
        if file.startswith(package) and not is_utf8(file):
            raise RequestError(
                f"In {walk.shown}, the name {readable(file)} is not UTF-8, "
                "so a wheel cannot hold it.",
                "Rename it. `convmv -r -f gbk -t utf-8` converts names from a Chinese Windows.",
            )
    folder, hashes = snapshot.take(ctx, walk)
    content = {file: each for file, each in hashes.items() if not _RESTATED.fullmatch(file)}
    untracked = walk.record.untracked  # which can decide whether the wheel holds a file
    return Origin(
        project,
        readable(name) or project,
        value_sha256([content, untracked] if untracked else content),
        snapshot=folder,
        links=tuple(walk.links.items()),
        # PKG-INFO comes before the archived tag, since a bundle writes the release that won there.
        version=_release(tag)
        or _release(_stated_version(walk.top))
        or _release(scm.archived_tag(walk.top)),
        revision=revision,
    )


def own_vllm(
    ctx: Context, text: str, asked: Version | None, oldest: Version
) -> tuple[Origin, Version]:
    """--source, and its release. `asked` is --vllm, which wins, as a fork's tags often lag."""
    found, shown = own(ctx, "vllm", text, "--source"), readable(redact(text))
    says = f"{shown} starts from vLLM {found.version} by its tags or its PKG-INFO"
    if asked:
        if found.version not in (None, asked) and not asked.is_devrelease:
            ctx.reporter.warn(f"{says}. It is built as {asked}, because --vllm says so.")
        return replace(found, version=asked), asked
    # `git fetch` is not advised: it helps only if the remote has the tags, and many do not.
    if not found.version:
        raise RequestError(
            f"{shown} does not tell which release it starts from: it has no release tag in its "
            "history, and no release in PKG-INFO or .git_archival.txt.",
            "Name that release with --vllm.",
        )
    if Version(found.version.base_version) < oldest:
        raise RequestError(
            f"{says}, which is too old: we build {oldest} and later.",
            "A fork's tags are often older than its code. If so, name its release with --vllm.",
        )
    if found.version.major > oldest.major:
        ctx.reporter.warn(f"{says}. If that is the fork's own number, name vLLM's with --vllm.")
    return found, found.version
