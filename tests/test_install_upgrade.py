"""`install --upgrade`. Real uv installs small wheels from loopback."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support.installs import KERNELS, PREFIX, SITE, add_users_files
from support.runs import until


def held():
    infos = sorted(info.stem for info in SITE.glob("*.dist-info") if "own" not in info.name)
    code = "import vllm.which; print(vllm.which.NAME)"
    return infos, subprocess.check_output([PREFIX / "bin/python", "-c", code], text=True).strip()


@pytest.fixture
def results(small_result):
    old = small_result("old", "same moved gone", extra=["vllm/stale.py"])
    return old, small_result("new", "same moved==2 come", version="2")


def test_forward_and_back_changes_only_what_differs(results, install, server):
    old, new = results
    install(old)
    still_there, unchanged = add_users_files(), [SITE / "same-1.dist-info/RECORD"]
    unchanged += SITE.glob("vllm/__pycache__/__init__.*")
    dates = [path.stat().st_ctime_ns for path in unchanged]
    assert "Add --upgrade" in install(new, code=2)
    server.requests.clear()

    install(new, "--upgrade")
    assert held() == (["come-1", "moved-2", "same-1", "vllm-2"], "new")
    assert not [*SITE.rglob("stale*"), *SITE.glob("gone*")]
    assert not [path for path, _ in server.requests if "same" in path]
    assert "repairing" not in install(new)

    install(old, "--upgrade", "--offline")
    assert held() == (["gone-1", "moved-1", "same-1", "vllm-1"], "old")
    assert (len(dates), dates) == (2, [path.stat().st_ctime_ns for path in unchanged])
    assert still_there()


def test_two_builds_of_one_version(small_result, install):
    install(small_result("old"))
    install(small_result("new"), "--upgrade")
    assert held() == (["dep-1", "vllm-1"], "new")


def test_a_failed_download_leaves_the_old_build_working(results, install, server):
    install(results[0])
    server.protect("me", "password")
    install(results[1], "--upgrade", code=4)
    assert "repairing" not in install(results[0])


@pytest.mark.parametrize("then", [0, 1], ids=["back", "onward"])
def test_a_killed_upgrade_is_finished_in_either_direction(results, install, forge, then):
    install(results[0])
    still_there = add_users_files()
    Path("gate").touch()
    with subprocess.Popen([*forge.command, "install", results[1], "--upgrade"]) as running:
        until(Path("gate.pid").exists, "a load")
        running.kill()
    Path("gate").unlink()
    assert "Run `install" in forge("serve", "model").stderr
    install(results[then], "--upgrade")
    ends = [["gone-1", "moved-1", "same-1", "vllm-1"], ["come-1", "moved-2", "same-1", "vllm-2"]]
    assert (held(), still_there()) == ((ends[then], results[then].name), True)


def test_the_users_changes_are_kept(results, install):
    install(results[0])
    KERNELS.write_text("my build")
    for name in ("same", "gone"):
        (SITE / f"{name}-1.dist-info").rename(SITE / f"{name}-7.dist-info")
    install(results[1], "--upgrade")
    assert held()[0] == ["come-1", "gone-7", "moved-2", "same-7", "vllm-2"]
    (kept,) = PREFIX.glob(f"vllm-forge/replaced-*/{KERNELS.relative_to(PREFIX)}")
    assert (kept.read_text(), KERNELS.read_text()) == ("my build", "kernels")
    (SITE / "vllm-2.dist-info").rename(SITE / "vllm-7.dist-info")
    assert "now holds vllm 7" in install(results[0], "--upgrade", code=2)


def test_a_prefix_without_a_list_of_packages_keeps_those_that_may_be_the_users(results, install):
    install(results[0])
    (PREFIX / "vllm-forge/packages.json").unlink()  # the first release wrote none
    install(results[1], "--upgrade")
    assert held() == (["come-1", "gone-1", "moved-2", "same-1", "vllm-2"], "new")


def test_an_image_installs_the_dependencies_before_it_has_the_wheel(small_result, forge, install):
    def context(result):
        made = json.loads(forge("image", result, "--engine=none", "--json").stdout)["path"]
        layers = [*Path(made).glob("toolkit/*"), *Path(made).glob("dependencies*/*")]
        return Path(made), [path.read_bytes() for path in layers]

    (first, layers), (second, same) = (
        context(small_result(n, "dep torch")) for n in ("old", "new")
    )
    assert (len(layers), layers == same) == (3, True)
    assert forge("install", first / "dependencies-1").returncode == 0
    assert [info.stem for info in SITE.glob("*.dist-info")] == ["torch-1"]
    date = (SITE / "torch-1.dist-info/RECORD").stat().st_ctime_ns
    assert forge("install", first / "dependencies").returncode == 0
    shutil.rmtree("cache")
    install(second / "result", "--offline")
    assert held() == (["dep-1", "torch-1", "vllm-1"], "new")
    assert (SITE / "torch-1.dist-info/RECORD").stat().st_ctime_ns == date
