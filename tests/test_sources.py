"""--source as a folder, an archive or a git URL, and releases that are not listed."""

import io
import json
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_vllm

from vllm_forge.errors import RequestError
from vllm_forge.sources import archive
from vllm_forge.sources.git import parse
from vllm_forge.store.digest import file_sha256

PLAN = ("plan", "--target", "cpu-x86", "--isa", "avx2", "--json")


def git(folder, *words):
    who = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    return subprocess.check_output(["git", "-C", folder, *who, *words], text=True).strip()


@pytest.fixture
def checkout(tmp_path):
    """One commit after the tag v0.34.0, on the branch feature/one."""
    folder = tiny_vllm.fork(tmp_path / "我的 fork")
    for name in ("PKG-INFO", "vllm/_version.py"):
        (folder / name).unlink()
    git(folder, "init", "-qb", "feature/one")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "release")
    git(folder, "tag", "v0.34.0")
    (folder / "vllm/tuning.json").write_text('{"mine": 1}\n')
    git(folder, "commit", "-qam", "tune")
    return folder


@pytest.fixture
def planned(forge):
    def run(*words):
        done = forge(*PLAN, *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def state(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path: (file_sha256(path), path.stat().st_mtime_ns) for path in files}


def test_the_same_code_gets_the_same_version_however_it_is_given(planned, checkout):
    first = planned("--source", checkout)
    assert first["version"].startswith("0.34.0+cpu.avx2.p")
    assert first["auto"]["recipe"] == "0.34.0"
    git(checkout, "archive", "--prefix=vllm-main/", "-o", Path("fork.zip").absolute(), "HEAD")
    commit, url = git(checkout, "rev-parse", "HEAD"), checkout.as_uri()
    for words in (
        [url],
        [f"git+{url}@feature/one"],
        [f"{url}@{commit[:9]}"],
        ["fork.zip", "--vllm", "0.34.0"],
    ):
        assert planned("--source", *words)["version"] == first["version"]
    assert planned("--source", f"{url}@v0.34.0")["version"] != first["version"]


def test_uncommitted_edits_count_and_ignored_files_do_not(planned, checkout):
    versions = [planned("--source", checkout)["version"]]
    for name in ("vllm/_version.py", "vllm/tuning.json", "vllm/new.py"):
        (checkout / name).write_text("# edited\n")
        before = state(checkout)
        versions.append(planned("--source", checkout)["version"])
        assert state(checkout) == before
    assert versions[0] == versions[1]
    assert len(set(versions)) == 3


def test_a_branch_that_moved_is_fetched_again_unless_offline(planned, checkout):
    words = ("--source", f"{checkout.as_uri()}@feature/one")
    first = planned(*words)["version"]
    git(checkout, "rm", "-q", "vllm/probing.py")
    git(checkout, "commit", "-qm", "less")
    assert planned(*words, "--offline")["version"] == first
    assert planned(*words)["version"] != first


def test_a_shallow_clone_gets_a_way_out(forge, planned, checkout):
    git(".", "clone", "-q", "--depth=1", checkout.as_uri(), "shallow")
    done = forge(*PLAN, "--source", "shallow")
    assert done.returncode == 2
    assert "--vllm, or run `git fetch --unshallow --tags`" in done.stderr
    named = planned("--source", "shallow", "--vllm", "0.34.0", "--local-version", "acme.3")
    assert named["version"] == "0.34.0+cpu.avx2.acme.3"
    git("shallow", "fetch", "-q", "--unshallow", "--tags")
    assert planned("--source", "shallow")["vllm"] == "0.34.0"


@pytest.mark.parametrize(
    ("version", "words", "named"),
    [
        ("0.35.0", ["--vllm", "0.34.0"], "starts from vLLM 0.35.0, not 0.34.0"),
        ("0.35.1.dev12+gabcdef", [], "does not tell which release"),
        ("0.11.0", [], "too old"),
    ],
)
def test_a_source_of_the_wrong_release(forge, version, words, named):
    done = forge(*PLAN, "--source", tiny_vllm.fork(Path("fork"), version), *words)
    assert (done.returncode, named in done.stderr) == (2, True)


def test_what_is_no_source(forge, checkout):
    for source in ("absent", checkout / "vllm", checkout / "setup.py"):
        assert forge(*PLAN, "--source", source).returncode == 2
    assert forge(*PLAN, "--source", f"{checkout.as_uri()}@absent").returncode == 4


def test_a_git_password_is_never_shown(forge, server):
    done = forge(*PLAN, "--source", server.protect("me", "s3cret") + "/vllm.git@main")
    logs = "".join(path.read_text() for path in Path("cache/logs").iterdir())
    assert done.returncode == 4
    assert server.requests
    assert "s3cret" not in done.stdout + done.stderr + logs


@given(
    st.sampled_from(["https://me:pw@host/a/b.git", "git@host:a/b.git", "ssh://git@host:22/b"]),
    st.from_regex(r"[a-z0-9][a-z0-9./_-]{0,12}", fullmatch=True),
    st.sampled_from(["", "git+"]),
)
def test_a_ref_is_told_from_a_user_name(url, ref, prefix):
    assert (parse(prefix + url).url, parse(prefix + url).ref) == (url, "HEAD")
    assert (parse(f"{prefix}{url}@{ref}").url, parse(f"{prefix}{url}@{ref}").ref) == (url, ref)


@pytest.mark.parametrize(("version", "recipe"), [("0.25.1", "0.32.0"), ("0.36.0rc1", "0.35.0")])
def test_an_unlisted_release_takes_the_nearest_recipe_and_its_own_torch(
    forge, planned, server, monkeypatch, version, recipe
):
    folder = tiny_vllm.fork(Path(f"vllm-{version}"), version)
    (folder / "requirements/cpu.txt").write_text("torch==2.99.0+cpu; platform_machine == 'x'\n")
    server.offer("simple", "vllm", Path(shutil.make_archive(folder.name, "gztar", ".", folder)))
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{server.url}/simple")
    assert forge(*PLAN, "--vllm", version, "--offline").returncode == 4
    assert server.requests == []
    plan = planned("--vllm", version)
    assert (plan["version"], plan["auto"]["recipe"]) == (f"{version}+cpu.avx2", recipe)
    assert plan["torch"]["version"] == "2.99.0"
    server.requests.clear()
    assert planned("--vllm", version, "--offline")["version"] == plan["version"]
    assert server.requests == []
    assert forge(*PLAN, "--vllm", "0.99.0").returncode == 4


@pytest.mark.parametrize("name", ["../escaped", "top/../../../escaped", "link/escaped"])
def test_a_tar_cannot_write_outside_its_folder(tmp_path, name):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open("a.tar", "w") as tar:
        for member in [link] * name.startswith("link") + [tarfile.TarInfo(name)]:
            tar.addfile(member, io.BytesIO())
    (tmp_path / "entry").mkdir()
    with pytest.raises(RequestError, match="Cannot unpack"):
        archive.unpack(Path("a.tar"), tmp_path / "entry/tree")
    assert not list(tmp_path.rglob("escaped"))


def test_a_zip_cannot_write_outside_its_folder(tmp_path):
    with zipfile.ZipFile("a.zip", "w") as zipped:
        zipped.writestr("../../escaped", "")
    (tmp_path / "entry").mkdir()
    archive.unpack(Path("a.zip"), tmp_path / "entry/tree")
    assert list(tmp_path.rglob("escaped")) == [tmp_path / "entry/tree/escaped"]


def test_an_archive_past_a_limit_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    huge = tarfile.TarInfo("huge")
    huge.size = 5 << 30
    Path("huge.tar").write_bytes(tarfile.TarInfo("first").tobuf() + huge.tobuf())
    many = shutil.make_archive("many", "zip", tiny_vllm.fork(Path("fork")))
    monkeypatch.setattr(archive, "MAX_FILES", 10)
    for number, path in enumerate(("huge.tar", many)):
        (entry := tmp_path / str(number)).mkdir()
        with pytest.raises(RequestError, match="more than 4 GiB or 10 files"):
            archive.unpack(Path(path), entry / "tree")
        assert not list(entry.glob("*/*"))


@pytest.mark.toolchain
@pytest.mark.usefixtures("tiny_index")
def test_a_checkout_builds_with_its_edits_and_its_release(forge, checkout, warm_cache, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    (checkout / "vllm/new.py").write_text("NEW = 1\n")
    done = forge("build", *PLAN[1:], "--source", checkout, "--smoke", "audit")
    assert done.returncode == 0, done.stderr
    record = json.loads(done.stdout)
    with zipfile.ZipFile(Path(record["path"], record["wheels"][0]["file"])) as wheel:
        assert wheel.read("vllm/new.py") == b"NEW = 1\n"
        assert b"version = '0.34.0'" in wheel.read("vllm/_version.py")
