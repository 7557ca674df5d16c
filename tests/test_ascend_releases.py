"""Every published release of the plugin, against upstream's compatibility table."""

import json
import shutil
from pathlib import Path

import pytest
import tomli
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from support import cann as stand_in
from support import huawei
from support.wheels import make_wheel

from vllm_forge.backends.ascend import lock, recipe, request
from vllm_forge.backends.ascend.checks import audit
from vllm_forge.backends.ascend.releases import default_stack, dockerfile, pins, plugin, published
from vllm_forge.backends.ascend.schema import AscendRelease
from vllm_forge.envs import python, uv
from vllm_forge.matrix import catalog
from vllm_forge.sources import listing

pytestmark = pytest.mark.toolchain
A2 = ("--target", "ascend-910b")
# From the table in the docs of 0.35.0rc1. Rows that it lacks are from the release's own table or,
# for 0.25.1rc1, 0.28.0rc1 and 0.29.0rc1, its Dockerfile. For 0.18.0 the table names a later build
# of torch-npu than the plugin pins, which the main index lacks.
TABLE = {
    "0.18.0": ("0.18.0", "8.5.1", "2.9.0"),
    "0.19.1rc1": ("0.19.1", "8.5.1", "2.9.0"),
    "0.20.2rc1": ("0.20.2", "9.0.0", "2.10.0"),
    "0.21.0rc1": ("0.21.0", "9.0.0", "2.10.0"),
    "0.22.1rc1": ("0.22.1", "9.0.0", "2.10.0"),
    "0.23.0rc1": ("0.23.0", "9.0.1", "2.10.0.post2"),
    "0.23.0": ("0.23.0", "9.1.0", "2.10.0.post4"),
    "0.23.0.post1": ("0.23.0", "9.1.0", "2.10.0.post4"),
    "0.24.0rc1": ("0.24.0", "9.0.1", "2.10.0.post2"),
    "0.25.1rc1": ("0.25.1", "9.0.1", "2.10.0.post2"),
    "0.26.0rc1": ("0.26.0", "9.1.0", "2.10.0.post4"),
    "0.27.1rc1": ("0.27.1", "9.1.0", "2.10.0.post4"),
    "0.28.0rc1": ("0.28.0", "9.1.0", "2.10.0.post4"),
    "0.29.0rc1": ("0.29.0", "9.1.0", "2.10.0.post4"),
    "0.30.0rc1": ("0.30.0", "9.2.0", "2.10.0.post4"),
    "0.30.0rc2": ("0.30.0", "9.2.0", "2.10.0.post7"),
    "0.35.0rc1": ("0.35.0", "9.3.0", "2.13.0.post1+dev20261216"),
}


@pytest.fixture
def shared(ascend_cache, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(ascend_cache))


@pytest.mark.parametrize("version", TABLE)
def test_a_release_is_read_as_upstreams_table_has_it(context, shared, version):
    ctx = context(target="ascend-910b", plugin=version)
    stack = plugin.identify(
        ctx, default_stack.pick(ctx, request.from_settings(ctx.settings, ctx.host))
    ).stack
    assert (stack.vllm, stack.cann, stack.torch_npu) == TABLE[version]
    assert all(
        f":{stack.cann}" in each and "{chip}" in each for each in (stack.image, stack.serving_image)
    )
    if row := recipe.load().releases.get(version):
        assert (row.vllm, row.cann) == (stack.vllm, stack.cann)


def test_a_source_that_follows_vllms_main_branch(plugin_source):
    names = ("CMakeLists.txt", "Dockerfile", "requirements.txt", "csrc/build_aclnn.sh")
    for name in (*names, ".github/vllm-release-tag.commit"):
        text = (plugin_source("0.30.0") / name).read_text()
        stand_in.write(Path("main", name), text.replace("VLLM_TAG=v0.30.0", "VLLM_TAG=main"))
    found = pins.read(Path("main"))
    assert (found.vllm, found.cann, found.linear_attention) == ("0.30.0", "9.2.0", "26.9.1")


WORD = st.from_regex(r"[a-z0-9][a-z0-9./:_-]{0,9}", fullmatch=True)


@given(
    WORD,
    WORD,
    st.sampled_from(["", '"', "'"]),
    st.sampled_from(["$A", "${A}", "${B:-%s}"]),
    st.text(),
)
def test_a_dockerfiles_arguments_are_filled_in(name, tag, quote, use, rest):
    text = f"# FROM x\narg A={quote}{name}{quote}\r\n"
    text += f"FROM --platform=$P \\\n {use.replace('%s', name)}:{tag} AS y\n"
    assert dockerfile.parse(text + rest).images[0] == f"{name}:{tag}"


@pytest.fixture
def stable_on_huaweis_index(context, shared, server, plugin_source, monkeypatch):
    """0.30.0rc2's source as 0.30.0.post2, which the main index here lacks."""
    if published.has_source(context(), "0.30.0.post2"):
        pytest.skip("the main index has that release")
    for name in (
        "CMakeLists.txt",
        "Dockerfile",
        "requirements.txt",
        "PKG-INFO",
        "csrc/build_aclnn.sh",
    ):
        text = (plugin_source("0.30.0") / name).read_text().replace("0.30.0rc2", "0.30.0.post2")
        stand_in.write(Path("top/source", name), text.replace("9.2.0_20260930220649", "9.2.1"))
    archive = Path(shutil.make_archive("vllm_ascend-0.30.0.post2", "gztar", "top"))
    server.offer("ascend", "vllm-ascend", archive)
    monkeypatch.setenv("VLLM_FORGE_ASCEND_INDEX", huawei.index(server))


def test_a_stable_release_on_huaweis_index_comes_before_the_listed_candidate(
    forge, stable_on_huaweis_index, tmp_path, monkeypatch
):
    words = ("plan", *A2, "--cann", stand_in.install(tmp_path / "Ascend", "9.2.1"), "--json")
    done = forge(*words)
    assert json.loads(done.stdout)["plugin"]["version"] == "0.30.0.post2", done.stderr
    assert "the newest stable release for CANN 9.2.1" in done.stderr
    assert json.loads(forge("newer", "--json").stdout)["plugins"] == {"vllm-ascend": "0.30.0.post2"}
    monkeypatch.setenv("VLLM_FORGE_ASCEND_INDEX", "none")
    assert json.loads(forge(*words).stdout)["plugin"]["version"] == "0.30.0rc2"


def test_lock_lists_it_in_place_of_the_candidate(forge, stable_on_huaweis_index, server):
    done = forge("lock", "--plugin", "0.30.0.post2", "--out", ".", "--json")
    assert done.returncode == 0, done.stderr
    texts = {Path(name).name: Path(name).read_text() for name in json.loads(done.stdout)["files"]}
    stack = AscendRelease.model_validate(tomli.loads(texts["0.30.0.toml"])).ascend.stack
    assert (stack.plugin, stack.cann, len(texts)) == ("0.30.0.post2", "9.2.1", 3)
    assert "torch-npu==" in texts["ascend-0.30.0.post2-aarch64.txt"]
    assert server.url not in "".join(texts.values())


def test_a_variants_label_is_not_part_of_its_name(context, server):
    names = ["a-1-cp312-cp312-manylinux_2_34_x86_64-310p.whl", "a-1-2-py3-none-any.whl"]
    stand_in.write(server.root / "a/index.html", "".join(f'<a href="{n}">{n}</a>' for n in names))
    found = [(file.name, file.variant) for file in listing.files(context(), server.url, "a")]
    assert found == [("a-1-cp312-cp312-manylinux_2_34_x86_64.whl", "310p"), (names[1], "")]


def test_a_torch_npu_that_aborts_beside_a_cuda_torch_needs_the_cpu_build(context, shared):
    Path("p.patch").write_text(
        "--- a/requirements.txt\n+++ b/requirements.txt\n@@ -17,2 +17,2 @@\n"
        "-torch-npu==2.10.0.post4\n+torch-npu==2.10.0.post7\n torchvision==0.25.0\n"
    )
    ctx = context(target="ascend-310p", vllm="0.30.0", plugin_patch=["p.patch"])
    asked = default_stack.pick(ctx, request.from_settings(ctx.settings, ctx.host))
    platform = catalog.platforms()["x86_64"].with_lock_for("2.34")
    interpreter = python.provide(ctx, python.choose(ctx, ["3.12"]))
    made = lock.without_building(ctx, asked, plugin.identify(ctx, asked), platform, interpreter)[0]
    assert made.unresolved == ("torch==2.10.0+cpu",)
    assert "VLLM_FORGE_TORCH_INDEX" in audit.complete(made.unresolved).reason
    assert Version(uv.pins(made.text)["fastapi"].version) >= Version("0.133")


def test_dated_builds_come_from_huaweis_nightly_index(context, shared, server, tmp_path):
    dated = {
        "torch-npu": "2.13.0.post1+dev20261216",
        "triton-ascend": "3.6.0+dev20261215",
        "flash-linear-attention-npu-a2": "26.11.0.dev20261210",
    }
    for name, version in dated.items():
        wheel = make_wheel(tmp_path, name.replace("-", "_"), version, {})
        server.offer("ascend/nightly", name, wheel)
    ctx = context(target="ascend-910b", cann="9.3.0", ascend_index=huawei.index(server))
    asked = default_stack.pick(ctx, request.from_settings(ctx.settings, ctx.host))
    platform = catalog.platforms()["x86_64"].with_lock_for("2.34")
    interpreter = python.provide(ctx, python.choose(ctx, ["3.12"]))
    made = lock.without_building(ctx, asked, plugin.identify(ctx, asked), platform, interpreter)[0]
    locked = uv.pins(made.text)
    assert {name: locked[name].version for name in dated} == dated
    venv = uv.create(ctx, interpreter, tmp_path / "venv")
    uv.install_lock(ctx, venv.python, "".join(locked[name].text for name in dated), "them")
    assert len(list(venv.site_packages.glob("*.dist-info"))) == len(dated)
