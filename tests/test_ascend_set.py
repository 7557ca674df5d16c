"""Whole Ascend sets from the published files, their locks, and the audit of broken ones."""

import json
import re
import shutil
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from support import cann as stand_in
from support import huawei
from support.cann import ARCH
from support.listed import listed_stack
from support.wheels import make_wheel, repack, write_wheel
from test_ascend_source import own_deps

from vllm_forge import pipeline
from vllm_forge.backends.ascend import schema as ascend
from vllm_forge.backends.ascend.checks import audit
from vllm_forge.backends.ascend.compile import kernels
from vllm_forge.commands.build import open_job
from vllm_forge.envs import uv
from vllm_forge.errors import CheckError
from vllm_forge.smoke import levels
from vllm_forge.wheels import manifest
from vllm_forge.wheels.wheel import open_wheel

pytestmark = pytest.mark.toolchain
A2 = ascend.targets()["ascend-910b"]


@pytest.fixture
def build(context, ascend_cache):
    def run(**options):
        defaults = {"target": A2.name, "kernels": "prebuilt", "smoke": "audit"}
        ctx = context(cache=ascend_cache, **defaults | options)
        return pipeline.build(*open_job(ctx))

    return run


@pytest.fixture
def result(build, tmp_path_factory, made={}):  # noqa: B006
    """The default stack, built once."""
    if not made:
        made["folder"] = build(out=tmp_path_factory.mktemp("default"))[0]
    return made["folder"]


@pytest.fixture
def published(result):
    return next(result.glob("vllm_ascend-*.whl"))


def without(pattern):
    def edit(files):
        removed = [files.pop(name) for name in list(files) if re.search(pattern, name)]
        assert removed

    return edit


def test_the_default_set(result):
    record = manifest.read(result)
    assert result.name == f"0.23.0+empty-{ARCH}-prebuilt"
    assert record.wheels[0].file == "vllm-0.23.0+empty-py3-none-any.whl"
    assert record.wheels[1].sha256 in {wheel.sha256 for wheel in listed_stack("0.23.0").wheels}
    assert (record.requires.chip, record.requires.cann) == ("910b", "9.1.0")
    assert record.unresolved == ("triton-ascend==3.2.2",)
    waiting = {check.name: check.reason for check in record.checks if check.status != "passed"}
    assert "cannot generate yet" in waiting.pop("audit.complete")
    assert list(waiting) == ["kernels.platform", "kernels.operator", "generate.npu", *levels.SERVE]
    lock = (result / "requirements.lock").read_text()
    assert uv.pins(lock)["torch-npu"].version == "2.10.0.post4"
    assert uv.pins(lock).keys().isdisjoint({"triton", "triton-ascend", "arctic-inference"})


def test_the_older_stack_resolves_whole_for_another_architecture(build):
    Path("label.patch").write_text("--- /dev/null\n+++ b/vllm/added.py\n@@ -0,0 +1 @@\n+A = 1\n")
    options = {"patch": ["label.patch"], "local_version": "acme.3", "build_number": 2}
    folder, record = build(vllm="0.18.0", arch="aarch64", **options)
    assert (record.unresolved, record.torch.flavour) == ((), "cpu")
    wheel = open_wheel(folder / "vllm-0.18.0+empty.acme.3-2-py3-none-any.whl")
    assert wheel.text("vllm/added.py") == "A = 1\n"
    assert uv.pins((folder / "requirements.lock").read_text())["triton-ascend"].version == "3.2.0"


def test_an_unresolved_requirement_fails_require_smoke(build):
    with pytest.raises(CheckError, match="VLLM_FORGE_ASCEND_INDEX"):
        build(require_smoke=True, smoke="kernels")
    assert not Path("dist").exists()


def test_an_ascend_index_completes_the_lock_and_supplies_nothing_else(build, server, tmp_path):
    triton = make_wheel(tmp_path, "triton_ascend", "3.2.2", {}, requires=huawei.TRITON_NEEDS)
    sha256 = server.offer("ascend", "triton-ascend", triton)
    server.offer("ascend", "einops", make_wheel(tmp_path, "einops", "99", {}))
    folder, record = build(ascend_index=server.protect("me", "s3cret/@") + "/ascend")
    lock = (folder / "requirements.lock").read_text()
    assert record.unresolved == ()
    assert {c.status for c in record.checks if c.name.startswith("audit.")} == {"passed"}
    assert sha256 in uv.pins(lock)["triton-ascend"].text
    assert uv.pins(lock)["einops"].version != "99"
    assert "s3cret" not in lock + (folder / "manifest.json").read_text()


def test_the_last_lines_say_that_an_unresolved_result_will_not_install(
    forge, ascend_cache, monkeypatch
):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(ascend_cache))
    done = forge("build", "--target=ascend-910b", "--kernels=prebuilt", "--smoke=audit")
    cause, advice = done.stdout.splitlines()[-2:]
    assert ("will not install" in cause, "VLLM_FORGE_ASCEND_INDEX" in advice) == (True, True)


@pytest.mark.parametrize(("name", "with_hash"), [("ascend-310p", False), ("ascend-950", True)])
def test_another_chips_wheel_comes_from_the_variant_index(
    build, published, server, name, with_hash
):
    target, index = ascend.targets()[name], huawei.index(server)
    operators = listed_stack("0.23.0").stack.operators[target.kernel_folder]
    huawei.offer_variant(server, Path(shutil.copy(published, ".")), "910b")
    wheel = huawei.for_chip(published, target, operators)
    huawei.offer_variant(server, wheel, target.image_word, with_hash=with_hash)
    folder, record = build(target=name, kernels="auto", ascend_index=index)
    assert (record.unresolved, record.wheels[1].file) == ((), published.name)
    assert {c.status for c in record.checks if c.name.startswith("audit.")} == {"passed"}
    assert build(target=name, ascend_index=index, offline=True)[0] == folder

    huawei.offer_variant(server, Path(shutil.copy(published, ".")), "a3")
    with pytest.raises(CheckError, match="built for ascend-910b, not ascend-a3"):
        build(target="ascend-a3", ascend_index=index)


def test_an_images_user_can_open_the_card(build, server, forge):
    folder = build(ascend_index=huawei.index(server))[0]
    made = json.loads(forge("image", folder, "--engine=none", "--base=openeuler", "--json").stdout)
    text = Path(made["path"], "Containerfile").read_text()
    assert "FROM quay.io/ascend/cann:9.1.0-910b-openeuler24.03-py3.12\n" in text
    assert (made["run"] in text, "--compiler" in text) == (True, True)
    assert {"--group-add=1000", "--device=/dev/davinci_manager"} <= set(made["run"].split())
    assert not json.loads(Path(made["path"], "dependencies/packages.json").read_text())[
        "cxx_compiler"
    ]


def test_a_lock_installs_what_only_the_ascend_index_has(context, server, tmp_path):
    lock = ""
    for name, index in (("torch_npu", "main"), ("triton_ascend", "ascend")):
        wheel = make_wheel(tmp_path, name, "1", {f"{name}.py": ""})
        lock += f"{name}==1 --hash=sha256:{server.offer(index, name.replace('_', '-'), wheel)}\n"
    ctx = context(index_url=f"{server.url}/main", ascend_index=f"{server.url}/ascend")
    options = ["--target", tmp_path / "site"]
    uv.install_lock(ctx, Path(shutil.which("python3")), lock, "both", options=options)
    assert (tmp_path / "site/triton_ascend.py").is_file()


@pytest.fixture
def compiled_as(build, published, tmp_path, monkeypatch):
    """Run the source path, with the published libraries in place of CANN's output."""

    def run(edit=lambda files: None):
        def compile_plugin(ctx, work, *_):
            version, python = work.plugin_version, "cp" + work.python.minor.replace(".", "")
            tag = f"{python}-{python}-linux_{ARCH}"
            with zipfile.ZipFile(published) as archive:
                names = [name for name in archive.namelist() if not name.endswith(("/", "RECORD"))]
                files = {name: archive.read(name) for name in names}
            old, new = "vllm_ascend-0.23.0.dist-info", f"vllm_ascend-{version}.dist-info"
            files[f"{old}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n"
            files = {name.replace(old, new): content for name, content in files.items()}
            edit(files)
            return write_wheel(tmp_path / f"raw/vllm_ascend-{version}-{tag}.whl", files)

        monkeypatch.setattr(kernels, "wheel", compile_plugin)
        monkeypatch.setattr("vllm_forge.envs.runtime.dependencies", lambda *_: uv.Venv(tmp_path))
        cann = str(stand_in.install(tmp_path / "Ascend"))
        return build(kernels="source", cann=cann, dep=list(own_deps("0.23.0")))

    return run


def test_repair_tags_the_real_libraries_and_bundles_nothing(compiled_as, published):
    folder, record = compiled_as()
    wheel = open_wheel(folder / record.wheels[1].file)
    assert wheel.platforms == [f"manylinux_2_34_{ARCH}"]
    on_host = partial(replace, device_code=audit.ON_THE_CARD)
    assert on_host(wheel).libraries == on_host(open_wheel(published)).libraries
    assert (record.plugin.kernels, record.toolchain["cann"]) == ("source", "9.1.0")
    assert "prebuilt" not in folder.name


def test_a_build_that_skipped_its_operators_is_not_published(compiled_as):
    with pytest.raises(CheckError, match="36 of its 39 operators have no kernels"):
        compiled_as(without("_cann_ops_custom"))
    assert not list(Path("dist").glob("*/*plugin*"))


def test_the_910b_wheel_offered_as_310p(forge, published, result):
    assert forge("audit", published).returncode == 0
    for path in (published, result):
        done = forge("audit", path, "--target", "ascend-310p", "--json")
        reasons = {check["name"]: check["reason"] for check in json.loads(done.stdout)["checks"]}
        assert done.returncode == 6
        assert "built for ascend-910b, not ascend-310p" in reasons["audit.chip"]


@pytest.mark.parametrize(
    ("pattern", "check", "named"),
    [
        ("kernel/ascend910b/", "operators", "36 of its 39"),
        (r"ascend910b/hc_post/.*\.o$", "operators", "hc_post"),
        ("aicpu_kernels.so", "operators", "aicpu_kernel"),
        (r"vllm_ascend_C\.", "operators", "vllm_ascend_C"),
        ("libvllm_ascend_kernels", "plugin", "libvllm_ascend_kernels.so"),
        ("_build_info", "chip", "no chip"),
    ],
)
def test_a_wheel_with_a_part_removed(published, tmp_path, pattern, check, named):
    stack = listed_stack("0.23.0").stack
    wheel = open_wheel(repack(published, tmp_path / "broken", without(pattern)))
    parts = audit.PluginAudit(wheel, A2, stack.operators["ascend910b"], stack.ai_cpu_operators)
    assert named in "; ".join(getattr(parts, check)())


@pytest.mark.parametrize(
    ("old", "new", "check", "named"),
    [
        ("torch-npu==2.10.0.post4", "torch-npu==2.9.0", "lock", "torch-npu 2.9.0"),
        ("\ntorch==2.10.0", "\ntorch==2.11.0", "versions", "torch-npu 2.10.0.post4"),
        ("\neinops==", "\ntriton==", "lock", "lacks einops; the lock has triton"),
        ('"vllm":"0.23.0"', '"vllm":"0.22.0"', "versions", "for vLLM 0.22.0"),
        ('["triton-ascend==3.2.2"]', "[]", "lock", "lacks triton-ascend"),
    ],
)
def test_a_set_that_does_not_go_together(result, old, new, check, named):
    text, lock = manifest.read(result).model_dump_json(), (result / "requirements.lock").read_text()
    record = manifest.Manifest.model_validate_json(text.replace(old, new))
    wheels = [open_wheel(result / wheel.file) for wheel in record.wheels]
    parts = audit.SetAudit(*wheels, A2, record, uv.pins(lock.replace(old, new)))
    assert named in "; ".join(getattr(parts, check)())
