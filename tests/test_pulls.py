"""--pr and --vllm main, against local repositories."""

import json
import shutil
from pathlib import Path

import pytest
from packaging.version import Version
from support import cann, tiny_vllm
from support.sources import FILES, content
from support.upstream import Upstream, replacing

from vllm_forge.errors import BuildError, DownloadError, RequestError
from vllm_forge.sources import origin, pulls, tree
from vllm_forge.store.cache import BundleFiles
from vllm_forge.store.digest import file_sha256

A = "vllm/a.py"
LINES = "".join(f"line {number}.\n" for number in range(30))


def edit(number, text="changed"):
    return {A: replacing(f"line {number}.", f"{text} {number}")}


@pytest.fixture
def upstream(tmp_path):
    made = Upstream(tiny_vllm.write(tmp_path / "upstream", FILES | {A: LINES}), "0.35.0")
    made.commit(edit(12, "main") | {"vllm/later.py": ""})
    return made


@pytest.fixture
def built(context, upstream):
    """The files of the source after the pull requests."""

    def run(*numbers, source=None, **options):
        ctx = run.ctx = context(pr=numbers, vllm_repository=str(upstream.folder), **options)
        found = origin.own(ctx, "vllm", source or f"{upstream.folder.as_uri()}@v0.35.0", "--source")
        run.patches = tree.series(pulls.before(ctx, found, ()), ())
        return content(tree.prepare(ctx, found.fetch(ctx), run.patches).path)

    return run


def changed(files):
    return [line for line in files[A].splitlines() if not line.startswith("line")]


def test_only_its_own_change_is_taken_even_beside_a_later_one(upstream, built):
    """A plain diff of the first would have main's line 12 as its context."""
    first = upstream.pull_request(1, edit(10), {"vllm/new.json": "{}\n", "csrc/cpu/a.cpp": None})
    upstream.pull_request(2, edit(20) | {"docs/picture.png": b"\0\1"})
    files = built(1, 2)
    assert changed(files) == ["changed 10", "changed 20"]
    assert files.keys() == {*FILES, A, "vllm/new.json"} - {"csrc/cpu/a.cpp"}
    assert built.patches[0].pull == (1, first)


def test_one_that_has_merged_main_or_builds_on_another(upstream, built):
    upstream.pull_request(1, edit(2), start="v0.35.0")
    upstream.git("checkout", "-q", "--detach", "refs/pull/1/head")
    upstream.git("merge", "-q", "--no-edit", "main")
    upstream.pull_request(1, edit(5), start="HEAD")
    upstream.pull_request(2, edit(25), start="refs/pull/1/head")
    assert changed(built(1)) == ["changed 2", "changed 5"]
    assert changed(built(1, 2)) == ["changed 2", "changed 5", "changed 25"]


@pytest.mark.parametrize("branch", ["releases/v0.35", "feature"])
def test_one_for_another_branch_leaves_out_that_branchs_commits(upstream, built, branch):
    upstream.git("branch", branch, upstream.pull_request(9, edit(3)))
    upstream.pull_request(1, edit(20), start=branch)
    if branch == "feature":
        words = (
            "commit-tree",
            "-m",
            "Trial",
            "-p",
            branch,
            "-p",
            "refs/pull/1/head",
            "HEAD^{tree}",
        )
        upstream.git("update-ref", "refs/pull/1/merge", upstream.git(*words))
    assert changed(built(1)) == ["changed 20"]


@pytest.mark.parametrize("squash", [False, True])
def test_a_merged_one_is_applied_before_its_release_and_skipped_after(
    upstream, built, squash, capsys
):
    upstream.pull_request(1, edit(20))
    upstream.commit(edit(2, "main"))
    upstream.merge(1, squash=squash)
    assert changed(built(1)) == ["changed 20"]
    shutil.copytree(upstream.folder, "no history", ignore=shutil.ignore_patterns(".git"))
    upstream.commit({A: replacing("changed 20", "changed again")})
    for source in ("no history", f"{upstream.folder.as_uri()}@main"):
        built(1, source=source)
        assert (built.patches, "already has" in capsys.readouterr().err) == ([], True)


def test_a_reverted_one_is_applied_again(upstream, built):
    upstream.pull_request(1, edit(20))
    upstream.merge(1, squash=True)
    upstream.commit({A: replacing("changed 20", "line 20.")}, 'Revert "A fix (#1)" (#2)')
    assert "changed 20" in changed(built(1, source=f"{upstream.folder.as_uri()}@main"))


def test_a_conflict_names_the_pull_request_and_its_files(upstream, built):
    upstream.pull_request(
        1, {A: replacing("main 12", "mine"), "vllm/later.py": "a = 1\n", "b": "1"}
    )
    with pytest.raises(BuildError, match=r"request 1 conflicts .* in: vllm/a.py, vllm/later.py\.$"):
        built(1)


def test_a_binary_file_of_the_package_is_not_dropped(upstream, built):
    upstream.pull_request(1, edit(1) | {"vllm/table.bin": b"\0\1"})
    with pytest.raises(RequestError, match=r"table\.bin"):
        built(1)


def test_a_forced_push_moves_only_what_is_not_pinned(upstream, built, tmp_path):
    old = upstream.pull_request(1, edit(20))
    assert changed(built(1)) == ["changed 20"]
    new = upstream.pull_request(1, edit(20, "other"))
    assert changed(built(1, offline=True)) == ["changed 20"]
    assert changed(built(1)) == ["other 20"]
    assert changed(built(f"1@{old[:8]}")) == ["changed 20"]
    assert changed(built(f"1@{old}", cache=tmp_path / "second")) == ["changed 20"]
    upstream.git("reflog", "expire", "--expire=now", "--all")
    upstream.git("gc", "-q", "--prune=now")
    with pytest.raises(DownloadError, match=f"It is now at {new}"):
        built(f"1@{old}", cache=tmp_path / "third")


def test_a_missing_or_malformed_one(built):
    with pytest.raises(DownloadError, match="has no pull request 7"):
        built(7)
    with pytest.raises(RequestError, match="--pr has a wrong value"):
        built("7@main")


def test_main_sorts_between_releases_and_names_its_commit(forge, tmp_path, monkeypatch):
    upstream = Upstream(tiny_vllm.fork(tmp_path / "upstream"), "0.35.0")
    upstream.git("tag", "v0.98.0", upstream.pull_request(1, {"on a branch": ""}))
    monkeypatch.setenv("VLLM_FORGE_VLLM_REPOSITORY", str(upstream.folder))
    plan, versions = ("plan", "--target", "cpu-x86", "--json", "--vllm"), []
    for name in ("one", "two"):
        commit = upstream.commit({name: ""})
        versions.append(json.loads(forge(*plan, "main").stdout)["version"])
    assert Version("0.98.9") < Version(versions[0]) < Version(versions[1]) < Version("0.99.0rc0")
    assert f".g{commit[:9]}" in versions[1]
    advice = json.loads(forge(*plan, versions[1]).stdout)["error"]["advice"]
    again = forge(*plan, versions[1], *advice.split()[-2:])
    assert json.loads(again.stdout).get("version") == versions[1], again.stderr


@pytest.mark.toolchain
def test_ascend_plans_with_a_pull_request_of_the_plugin(
    forge, plugin_source, ascend_cache, tmp_path, monkeypatch
):
    upstream = Upstream(shutil.copytree(plugin_source("0.23.0"), tmp_path / "plugin"), "0.23.0")
    upstream.pull_request(5, {"vllm_ascend/utils.py": lambda text: f"{text}MINE = 1\n"})
    monkeypatch.setenv("VLLM_FORGE_PLUGIN_REPOSITORY", str(upstream.folder))
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(ascend_cache))
    words = ("--target", "ascend-910b", "--plugin-pr", 5, "--json")
    plan = json.loads(forge("plan", *words, "--cann", cann.install(tmp_path / "Ascend")).stdout)
    assert (plan["patches"][-1], plan["plugin"]["version"][:8]) == ("pull request 5", "0.23.0+p")
    assert "have to be compiled" in forge("plan", *words, "--kernels", "prebuilt").stderr
    context = Path(json.loads(forge("containerfile", *words).stdout)["path"])
    assert "+MINE = 1" in next(context.glob("inputs/*/pr-5-*")).read_text()


def test_a_bundle_has_the_change_only_for_its_own_source(upstream, context, tmp_path):
    head, url = upstream.pull_request(1, edit(20)), upstream.folder.as_uri()
    online = context(pr=[1], vllm_repository=url)
    release, later = (origin.own(online, "vllm", f"{url}@{ref}", "") for ref in ("v0.35.0", "main"))
    (file,) = pulls.files(online, release)
    assert pulls.pinned(online) == {"pr": [f"1@{head}"]}
    ctx = context(pr=[1], cache=tmp_path / "elsewhere", vllm_repository="absent")
    ctx.store.bundle = BundleFiles(file.parent, {file.name: file_sha256(file)}, "")
    assert pulls.files(ctx, release) == [file]
    with pytest.raises(DownloadError, match="does not hold pull request 1"):
        pulls.files(ctx, later)


@pytest.mark.toolchain
@pytest.mark.usefixtures("tiny_index")
def test_main_builds_and_is_built_again_after_it_has_moved(
    forge, warm_cache, tmp_path, monkeypatch
):
    upstream = Upstream(tiny_vllm.fork(tmp_path / "upstream"), "0.35.0")
    monkeypatch.setenv("VLLM_FORGE_VLLM_REPOSITORY", str(upstream.folder))
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    words = (
        "--target=cpu-x86",
        "--isa=avx2",
        "--tuning=off",
        "--local-version=acme.3",
        "--glibc=2.28",
    )
    done = forge("build", *words, "--vllm=main", "--smoke=audit", "--json")
    assert done.returncode == 0, done.stderr
    upstream.commit({"vllm/later.py": ""})
    again = forge("rebuild", json.loads(done.stdout)["path"])
    assert "has the same bytes" in again.stdout, again.stderr
