"""What was written against a released commit, or stored by it, still works. Its own code runs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, runner
from support import tiny_vllm

from vllm_forge.cli import tasks
from vllm_forge.settings import Settings, flag

pytestmark = pytest.mark.slow
RELEASED = ["0e5f9f7", "31fc37d"]
OLD = ("--vllm", "0.35.0")


@pytest.fixture(scope="module", params=RELEASED)
def released(request, tmp_path_factory):
    """Its Python, with its source and its tests' support in place of ours."""
    folder = tmp_path_factory.mktemp("released")
    archive = ["git", "-C", ROOT, "archive", "-o", folder / "all.tar", request.param]
    if not shutil.which("git") or subprocess.run(archive).returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "-xf", "all.tar"], cwd=folder, check=True)
    return runner(
        "env",
        *["--unset=VLLM_FORGE_ASCEND_INDEX"] * (request.param == "0e5f9f7"),  # it has no `none`
        f"PYTHONPATH={folder}/src:{folder}/tests",
        sys.executable,
    )


def answer(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def keys(value, path=""):
    """The path of every key. Some tables are keyed by the names of packages, which may change."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    if not isinstance(value, dict) or path in (".toolchain", ".auto"):
        return set()
    inner = (keys(item, f"{path}.{name}") for name, item in value.items())
    return {f"{path}.{name}" for name in value}.union(*inner)


def test_every_task_flag_and_setting_is_still_there(released):
    listed = re.findall(r"(?m)^  (\w+)  ", released("-m", "vllm_forge", "--list").stdout)
    assert len(listed) >= 20
    for task in listed:
        told = released("-m", "vllm_forge", task, "--help").stdout
        flags = set(re.findall(r"(?m)^  (--[\w-]+)", told))
        assert "--json" in flags
        assert flags <= set(map(flag, [*tasks.options(task), *tasks.TASKS[task].operands]))
    code = "from vllm_forge.settings import Settings; print(Settings().model_dump_json())"
    defaults = answer(released("-c", code))
    assert defaults.pop("ascend_index") in (None, "auto")  # `auto` can only add packages
    assert defaults.items() <= json.loads(Settings().model_dump_json()).items()


@pytest.mark.parametrize(
    "words",
    [
        ["targets"],
        ["plan", "--target", "cpu-x86", *OLD],
        ["plan", "--target", "cpu-aarch64", "--isa", "graviton3", "--onednn", "source", *OLD],
        ["plan", "--target", "ascend-910b", "--kernels", "prebuilt"],
        ["plan", "--target", "ascend-310p"],
        ["plan", "--target", "cuda"],
        ["doctor", "--offline"],
        ["matrix", *OLD],
        ["clean", "--dry-run"],
        ["explain", "build.log"],
        ["audit", "build.log"],
    ],
    ids=" ".join,
)
def test_exit_codes_and_json_keys_are_kept(released, forge, words):
    Path("build.log").write_text("c++: fatal error: Killed signal terminated program cc1plus\n")
    then, now = released("-m", "vllm_forge", *words, "--json"), forge(*words, "--json")
    assert now.returncode == then.returncode
    assert keys(json.loads(then.stdout)) - keys(json.loads(now.stdout)) == set()


@pytest.mark.toolchain
def test_its_cache_its_result_and_its_index_are_used(
    released, forge, warm_cache, tiny_index, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    fork = "import pathlib; from support import tiny_vllm; tiny_vllm.fork(pathlib.Path('old'))"
    assert released("-c", fork).returncode == 0
    words = ("build", "--target", "cpu-x86", "--isa", "avx2", "--smoke", "audit", "--json")
    source = tiny_vllm.fork(tmp_path / "new")
    cold = answer(forge(*words, "--source", source, "--out", "cold"))
    for kind in ("builds", "compiled", "packaged", "wheels"):
        shutil.rmtree(warm_cache / kind)
    then = answer(released("-m", "vllm_forge", *words, "--source", "old"))
    answer(released("-m", "vllm_forge", "index", "dist", "--out", "site", "--json"))

    now = answer(forge(*words, "--source", source))
    assert now["wheels"] == cold["wheels"]
    assert keys(then) - keys(now) == set()
    answer(forge("audit", then["path"], "--json"))
    assert len(answer(forge("index", "dist", "--out", "site", "--json"))["added"]) == 1
    page = Path("site/cpu-x86/avx2/simple/vllm/index.html").read_text()
    assert all(made["wheels"][0]["sha256"] in page for made in (then, now))
