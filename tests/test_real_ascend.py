"""A real Ascend set's running checks, on sets and hosts that are broken on purpose.

FORGE_TEST_ASCEND=dist/ascend-910b/0.18.0+empty-x86_64-prebuilt pytest -m result
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import cann as stand_in
from support import huawei
from support.cann import ARCH
from support.listed import listed_stack
from support.wheels import repack
from test_real_wheel import outcome

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.releases import published
from vllm_forge.sources import listing
from vllm_forge.store.digest import file_sha256

RESULT = Path(os.environ.get("FORGE_TEST_ASCEND", "")).absolute()
CHIPS = [("ascend-310p", "310P3"), ("ascend-910b", "910B3")]
"""test_real_replay.py installs a result for the second."""
pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RESULT, tmp_path / "result")


def test_a_plugin_that_vllm_does_not_find(forge, folder, tmp_path):
    def edit(files):
        files.pop(next(name for name in files if name.endswith("entry_points.txt")))

    wheel = next(folder.glob("vllm_ascend-*.whl"))
    before = file_sha256(wheel)
    shutil.copy(repack(wheel, tmp_path / "broken", edit), wheel)
    record = folder / "manifest.json"
    record.write_text(record.read_text().replace(before, file_sha256(wheel)))
    code, found = outcome(forge("smoke", folder, "--json"))
    assert code == 6
    assert "not vllm_ascend.platform.NPUPlatform" in found["failed"]["kernels.platform"]


def test_a_card_that_is_listed_but_does_not_work(forge, folder, tmp_path, monkeypatch):
    wanted = json.loads((folder / "manifest.json").read_text())["requires"]["cann"]
    root = stand_in.install(tmp_path / "Ascend", wanted)
    monkeypatch.setenv("PATH", f"{stand_in.npu_smi(root, '910B3')}:{os.environ['PATH']}")
    code, found = outcome(forge("smoke", folder, "--cann", root, "--json"))
    assert code == 6
    assert "kernels.platform" in found["passed"]
    assert "libhccl.so" in found["failed"]["kernels.operator"]
    assert found["not_run"]["generate.npu"] == "kernels.operator failed"
    assert found["not_run"]["serve.health"] == "an earlier check failed"


@pytest.mark.parametrize(("name", "chip"), CHIPS if os.environ.get("FORGE_TEST_ALL") else CHIPS[:1])
def test_the_default_result_is_complete_and_installs(
    forge, context, server, tmp_path, monkeypatch, name, chip
):
    ctx, listed, target = context(), listed_stack("0.23.0"), schema.targets()[name]
    wheel = published.wheel(
        ctx, schema.targets()["ascend-910b"], "0.23.0", listed.wheels, "3.12", ARCH
    )
    operators = listed.stack.operators[target.kernel_folder]
    dressed = huawei.for_chip(listing.fetch(ctx, published.NAME, wheel), target, operators)
    huawei.offer_variant(server, dressed, target.image_word)
    monkeypatch.setenv("VLLM_FORGE_ASCEND_INDEX", huawei.index(server))
    made = json.loads(forge("build", "--target", name, "--smoke=audit", "--json").stdout)
    assert made["unresolved"] == []
    root = stand_in.install(tmp_path / "Ascend", ops=target.ops_word)
    monkeypatch.setenv("PATH", f"{stand_in.npu_smi(root, chip)}:{os.environ['PATH']}")
    done = forge("install", made["path"], "--cann", root)
    assert done.returncode == 0, done.stderr
