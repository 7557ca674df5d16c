"""Our outputs, our cache and the settings file never become part of a source."""

import shutil
import tarfile
from pathlib import Path

import pytest
from support import tiny_vllm
from support.sources import FILES, PIN, commit, content, given_as
from support.wheels import make_wheel

from vllm_forge.bundles import toolkit
from vllm_forge.bundles.folder import build_context
from vllm_forge.bundles.inputs import Inputs
from vllm_forge.errors import RequestError
from vllm_forge.publishing import index_contents, pages
from vllm_forge.sources import deps, origin
from vllm_forge.store.digest import file_sha256, tree_sha256
from vllm_forge.wheels import result
from vllm_forge.wheels.manifest import File, Manifest

STORED = Path(__file__).with_name("data") / "manifest-1.json"


def write_outputs(ctx, folder, out):
    wheel = make_wheel(Path("made"), "vllm", "0.35.0+cpu", {"vllm/__init__.py": ""})
    own = {"wheels": (File.of(wheel),), "lock": result.describe_lock(""), "version": "0.35.0+cpu"}
    own |= {"target": "cpu-x86", "onednn": "prebuilt", "left_out": {}}
    record = Manifest.model_validate_json(STORED.read_bytes()).model_copy(update=own)
    result.publish(ctx.store, folder / out / "cpu-x86/0.35.0", record, [wheel], "")
    entry, index = (
        index_contents.Entry(record, folder / out / "cpu-x86/0.35.0"),
        folder / "csrc/cpu",
    )
    index_contents.add(index, index_contents.Ledger(), [entry])
    pages.write_all(index, list(index_contents.held(index)), None)
    with build_context(ctx, folder / out / "images/one", "result") as draft:
        (draft / "Containerfile").touch()
        toolkit.wheel(draft / "toolkit")
    top = Path("vllm-forge-bundle")
    tiny_vllm.write(top, {"bundle.json": '{"forge_version": "0.1.0"}', "files/a.whl": ""})
    shutil.copytree(top, folder / "unpacked")
    for name, mode in (("kit", "w"), ("kit.tgz", "w:gz")):
        with tarfile.open(folder / name, mode) as tar:
            tar.add(top)
    left = ["env/pyvenv.cfg", "env/lib/a.py", "half/vllm-forge/unfinished", "objects/CACHEDIR.TAG"]
    left += ["vllm-forge.toml", "vllm/vllm-forge.toml", f"{out}/cpu-x86/.publishing-1/new/a.whl"]
    tiny_vllm.write(folder, dict.fromkeys(left, "ours"))


@pytest.mark.parametrize(
    ("form", "out"), [("folder", "."), ("checkout", "vllm"), ("tar", "wheels")]
)
def test_what_we_wrote_never_becomes_source(taken, context, small_fork, form, out):
    write_outputs(context(), small_fork, out)
    assert content(taken(given_as(form, small_fork))) == FILES


def test_what_we_wrote_changes_neither_the_version_nor_the_record(context, small_fork):
    commit(small_fork)
    ctx = context(cache=small_fork / "work")
    before = origin.own(ctx, "vllm", str(small_fork), "--source")
    write_outputs(ctx, small_fork, "wheels")
    for each in (ctx, context()):
        after = origin.own(each, "vllm", str(small_fork), "--source")
        assert (after.sha256, after.revision.clean) == (before.sha256, True)
    (small_fork / "wheels/mine.txt").touch()
    assert not origin.own(ctx, "vllm", str(small_fork), "--source").revision.clean


def test_files_that_only_look_like_ours_are_source(taken, small_fork):
    alike = {"web/manifest.json": '{"name": 1}', "web/index.json": "[]", "web/index.html": ""}
    alike |= {"tmp/a": "", "wheels/a.whl": "", "web/bundle.json": "{", "web/Containerfile": ""}
    tiny_vllm.write(small_fork, alike)
    assert content(taken(small_fork)) == FILES | alike


def test_the_source_cannot_be_the_cache(context, small_fork):
    with pytest.raises(RequestError, match="both a source and the cache"):
        origin.own(context(cache=small_fork), "vllm", str(small_fork), "--source")


@pytest.mark.parametrize("form", ["folder", "tar"])
@pytest.mark.parametrize("with_settings", [False, True])
def test_a_dep_travels_without_settings_and_keeps_its_hash(
    context, small_fork, form, with_settings
):
    plain = tree_sha256(small_fork)
    if with_settings:
        (small_fork / "vllm-forge.toml").write_text("secret")
    given = Path(given_as(form, small_fork))
    dep, inputs = deps.locate(context(), "acl", PIN, given), Inputs(Path("kit"), "kit/")
    assert dep.sha256 == (plain if given.is_dir() or with_settings else file_sha256(given))
    inputs.add_deps([dep])
    copy = Path(inputs.options["dep"][0].removeprefix("acl="))
    assert deps.locate(context(), "acl", PIN, copy).sha256 == dep.sha256
    assert not with_settings or content(copy) == FILES
