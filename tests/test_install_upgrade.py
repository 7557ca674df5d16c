"""`install --upgrade`. Real uv installs small wheels from loopback."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import installs
from support.installs import KERNELS, PREFIX, SITE, add_users_files
from support.runs import until
from support.wheels import make_wheel
from uv import find_uv_bin

from vllm_forge.envs.uv import Venv
from vllm_forge.installing import ownership

pytestmark = pytest.mark.slow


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


def user_installs(name, version, requires=()):
    wheel = make_wheel(Path("mine"), name, version, {f"{name}/__init__.py": ""}, requires=requires)
    argv = [find_uv_bin(), "pip", "install", "-q", "--offline", "--no-deps", "--no-cache", wheel]
    subprocess.run([*argv, "--python", PREFIX / "bin/python"], check=True)


def test_an_upgrade_keeps_the_users_version_and_what_a_plugin_needs(results, install):
    install(results[0])
    user_installs("moved", "7")
    user_installs("come", "7")
    user_installs("plugin", "1", ["vllm", "gone", "absent; extra == 'more'"])
    assert "leaving moved 7 as it is" in install(results[1], "--upgrade")
    assert held()[0] == ["come-7", "gone-1", "moved-7", "plugin-1", "same-1", "vllm-2"]


@pytest.mark.parametrize("need", ["moved<2", "vllm==1"])
def test_an_upgrade_that_would_break_a_plugin_changes_nothing(results, install, need):
    install(results[0])
    user_installs("plugin", "1", [need, "same>5"])
    before, said = held(), install(results[1], "--upgrade", code=2)
    assert (f"your plugin needs {need}" in said, "same" in said.partition("error")[2]) == (1, 0)
    assert (held(), "repairing" in install(results[0])) == (before, False)


@pytest.mark.parametrize(("version", "code"), [("1", 2), ("2", 0)])
def test_an_extra_keeps_the_users_version_or_names_the_conflict(
    small_result, install, server, version, code
):
    installs.offer(server, "codec", "3")
    installs.offer(server, "sound", "1", requires=["codec>=2"])
    install(result := small_result())
    user_installs("codec", version)
    said = install(result, "--extra=audio", code=code)
    assert ("sound needs codec>=2" in said, "sound-1" in held()[0]) == (bool(code), not code)
    assert f"codec-{version}" in held()[0]


def test_a_prefix_shares_no_file_and_an_older_one_is_mended(results, install):
    def shared():
        paths = (path for path in PREFIX.rglob("*") if path.is_file() and not path.is_symlink())
        return [path for path in paths if path.stat().st_nlink > 1]

    install(results[0])
    assert shared() == []
    module = SITE / "same/__init__.py"
    date = module.stat().st_mtime_ns
    Path("in-another-prefix").hardlink_to(module)
    assert "repairing" not in install(results[0])
    assert (shared(), module.stat().st_mtime_ns) == ([], date)


def test_a_python_that_other_users_cannot_reach_is_named(context, capsys):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "home").mkdir(0o700)
        (folder / "env/bin").mkdir(parents=True)
        (folder / "env/bin/python").symlink_to(folder / "home/python")
        for mode in (0o700, 0o711):
            (folder / "home").chmod(mode)
            ownership.warn_of_hidden_python(context(), Venv(folder / "env"))
            assert ("--env conda" in capsys.readouterr().err) == (mode == 0o700)
