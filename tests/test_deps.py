"""Getting the sources of `--onednn source`, from disk and from local git repositories."""

import dataclasses
import shutil
import tarfile
from pathlib import Path

import pytest
from support.sources import git

from vllm_forge.backends.cpu import request
from vllm_forge.backends.cpu.planning import decide
from vllm_forge.errors import DownloadError, RequestError
from vllm_forge.matrix.schema import GitPin, UrlPin
from vllm_forge.sources import deps
from vllm_forge.store.digest import file_sha256

MARKER = "include/library.h"


def commit(folder, text):
    (folder / "include").mkdir(parents=True, exist_ok=True)
    (folder / MARKER).write_text(text)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", text]):
        git(folder, *words)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def pin(tmp_path):
    pinned = commit(tmp_path / "repository", "pinned\n")
    commit(tmp_path / "repository", "later\n")
    return GitPin(git=(tmp_path / "repository").as_uri(), commit=pinned, marker=MARKER)


@pytest.fixture
def work(context, pin):
    def run(**options):
        ctx = run.ctx = context(target="cpu-aarch64", vllm="0.35.0", **options)
        asked = request.from_settings(ctx.settings, ctx.host)
        steering = asked.release.targets["cpu-aarch64"].model_copy(update={"deps": {"acl": pin}})
        release = asked.release.model_copy(update={"targets": {"cpu-aarch64": steering}})
        return decide(ctx, dataclasses.replace(asked, release=release))

    return run


def test_the_pinned_commit_is_fetched_as_it_was_committed(context, pin, tmp_path, monkeypatch):
    mirrored = pin.model_copy(update={"git": "file:///absent/acl.git"})
    config = f'[core]\nautocrlf = true\n[url "{pin.git}"]\ninsteadOf = {mirrored.git}\n'
    (tmp_path / "gitconfig").write_text(config)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    source = deps.fetch(context(), deps.locate(context(), "acl", mirrored, None))
    assert (source.path / MARKER).read_bytes() == b"pinned\n"


def test_a_commit_that_the_repository_lacks(context, pin):
    dep = deps.locate(context(), "acl", pin.model_copy(update={"commit": "1" * 40}), None)
    with pytest.raises(DownloadError) as raised:
        deps.fetch(context(), dep)
    assert "--dep acl=PATH" in raised.value.advice


def test_auto_builds_from_source_while_it_can_get_it(work):
    assert work().version == "0.35.0+cpu.armv82"
    assert work.ctx.choices["onednn"] == "source"
    Path("repository").rename("away")
    assert work().version == "0.35.0+cpu.armv82.nodnnl"
    assert work.ctx.choices["onednn"] == "none"
    assert work(onednn="source").onednn == "source"
    Path("away").rename("repository")
    deps.fetch(work.ctx, work().deps[0])
    shutil.rmtree("repository")
    assert work().onednn == "source"


def test_a_source_from_disk_marks_the_version_by_its_content(work):
    first = work(dep=["acl=repository"]).version
    assert first.startswith("0.35.0+cpu.armv82.p")
    shutil.copytree("repository", "a copy", ignore=shutil.ignore_patterns(".git"))
    assert work(dep=["acl=a copy"]).version == first
    Path("a copy", MARKER).write_text("edited")
    assert work(dep=["acl=a copy"]).version != first


@pytest.mark.parametrize(("top", "extra"), [("acl-1.0", None), (".", None), ("acl", "._acl")])
def test_an_archive_as_people_pack_it(context, pin, top, extra):
    with tarfile.open("acl.tar.xz", "w:xz") as archive:
        archive.add("repository/include", f"{top}/include")
        archive.addfile(tarfile.TarInfo(extra or f"{top}/README"))
    source = deps.fetch(context(), deps.locate(context(), "acl", pin, Path("acl.tar.xz")))
    assert (source.path / MARKER).read_text() == "later\n"


@pytest.mark.parametrize(
    ("member", "named"), [("other/README", "not the source of acl"), ("../out", "Cannot unpack")]
)
def test_a_wrong_archive(context, pin, member, named):
    with tarfile.open("acl.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(member))
    with pytest.raises(RequestError, match=named):
        deps.fetch(context(), deps.locate(context(), "acl", pin, Path("acl.tar")))


def test_a_pinned_zip_is_checked_by_hash(context, pin, server):
    path = Path(shutil.make_archive(server.root / "acl", "zip", "repository"))
    pinned = UrlPin(url=f"{server.url}/acl.zip", sha256=file_sha256(path), marker=MARKER)
    assert (
        deps.fetch(context(), deps.locate(context(), "acl", pinned, None)).path / MARKER
    ).is_file()
    with pytest.raises(DownloadError, match="is pinned"):
        deps.fetch(
            context(),
            deps.locate(context(), "acl", pinned.model_copy(update={"sha256": "0" * 64}), None),
        )
    with pytest.raises(RequestError, match="not a tar or zip"):
        deps.locate(context(), "acl", pin, Path("repository", MARKER))
