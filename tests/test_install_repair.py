"""`install` after a failure, a kill or damage. Real uv installs small wheels from loopback."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.installs import KERNELS, PREFIX, SITE, add_users_files
from support.runs import until

pytestmark = pytest.mark.slow


def test_a_retry_keeps_what_the_user_has_added(small_result, install, server):
    result = small_result()
    server.protect("me", "password")
    install(result, code=4)
    still_there = add_users_files()
    server.login = None
    install(result)
    assert still_there()


def test_a_retry_with_another_result_takes_out_only_the_first(small_result, install):
    install(small_result("bad", "old", loads=False, extra=["vllm/stale.py"]), code=3)
    still_there = add_users_files()
    install(small_result())
    assert still_there()
    assert not [*SITE.glob("old*"), *SITE.rglob("stale*")]


def test_what_the_first_release_left_unfinished_is_finished(small_result, install):
    install(small_result("bad", loads=False), code=3)
    (PREFIX / "vllm-forge/unfinished").write_text("")
    for name in ("METADATA", "RECORD"):  # as when uv is killed in the middle of a package
        (SITE / "dep-1.dist-info" / name).unlink()
    still_there = add_users_files()
    install(small_result())
    assert still_there()
    assert (SITE / "dep-1.dist-info/METADATA").exists()


def test_a_killed_install_leaves_no_child_and_the_same_command_finishes(
    small_result, install, forge
):
    result = small_result()
    (PREFIX / "vllm-forge").mkdir(parents=True)  # as after a kill at the very start
    Path("gate").touch()
    with subprocess.Popen([*forge.command, "install", result]) as running:
        child = until(lambda: Path("gate.pid").exists() and Path("gate.pid").read_text(), "a load")
        running.kill()
    assert running.returncode == -signal.SIGKILL
    until(lambda: not Path("/proc", child, "exe").exists(), "the child to end")
    refused = forge("serve", "model")
    assert (refused.returncode, "Run `install" in refused.stderr) == (2, True)
    still_there = add_users_files()
    Path("gate").unlink()
    install(result)
    assert still_there()


def test_the_users_own_version_of_a_package_that_was_tried_stays(small_result, install):
    install(small_result("bad", "old", loads=False), code=3)
    (SITE / "old-1.dist-info").rename(SITE / "old-2.dist-info")
    install(small_result())
    assert (SITE / "old/__init__.py").exists()


SMALL_DISK = """
import json, subprocess, sys
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "none", "vllm-env"], check=True)
for kib in (4, 40, 80, 1 << 20):
    subprocess.run(["mount", "-o", f"remount,size={kib}k", "vllm-env"], check=True)
    done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
    print(json.dumps([done.returncode, done.stderr]))
subprocess.run("vllm-env/bin/vllm", check=True, stdout=sys.stderr)
"""


@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode != 0,
    reason="needs a mount namespace for its small disk",
)
def test_a_full_disk_is_named_and_more_room_is_all_it_takes(small_result, forge):
    PREFIX.mkdir()
    argv = ["unshare", "-rm", sys.executable, "-c", SMALL_DISK, *forge.command]
    output = subprocess.check_output([*argv, "install", small_result()])
    *failures, last = map(json.loads, output.splitlines())
    for code, said in failures:
        assert (code, "Free some space" in said) == (3, True), said
    assert last[0] == 0, last


def empty(*paths):
    for path in paths:
        path.write_bytes(b"")


DAMAGE = {
    "empty kernels": lambda: empty(KERNELS),
    "kernels and their list": lambda: empty(KERNELS, SITE / "vllm-1.dist-info/RECORD"),
    "no kernels": KERNELS.unlink,
    "no metadata": lambda: shutil.rmtree(SITE / "vllm-1.dist-info"),
    "no command": (PREFIX / "bin/vllm").unlink,
    "a dependency, and with it uv's copy": lambda: empty(SITE / "dep/__init__.py"),
    "no Python": (PREFIX / "bin/python").unlink,
}


@pytest.mark.parametrize("harm", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_repaired(small_result, install, harm):
    install(result := small_result())
    still_there = add_users_files()
    harm()
    assert "repairing" in install(result)
    assert (KERNELS.read_text(), (SITE / "dep/__init__.py").read_text()) == ("kernels", "A = 1")
    assert still_there()
    shutil.rmtree("cache")
    assert "repairing" not in install(result, "--offline")


def test_a_repair_loses_no_change_of_the_users(small_result, install, tmp_path):
    install(result := small_result())
    KERNELS.write_text("my build")
    (SITE / "dep-1.dist-info").rename(SITE / "dep-2.dist-info")
    assert "leaving dep 2" in install(result)
    (kept,) = PREFIX.glob(f"vllm-forge/replaced-*/{KERNELS.relative_to(PREFIX)}")
    assert (kept.read_text(), KERNELS.read_text()) == ("my build", "kernels")

    checkout = (SITE / "vllm").rename(tmp_path / "checkout")
    (SITE / "vllm").symlink_to(checkout)
    KERNELS.write_text("my build")
    assert "Remove the link" in install(result, code=2)
    (SITE / "vllm-1.dist-info").rename(SITE / "vllm-2.dist-info")
    assert "now holds vllm 2" in install(result, code=2)
    assert KERNELS.read_text() == "my build"


@pytest.mark.toolchain
def test_our_own_python_and_compiler_survive_a_kill_and_are_repaired(
    small_result, install, forge, warm_cache, monkeypatch
):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    result, ours = small_result(cxx_compiler=True), PREFIX / "vllm-forge"
    for part in ("python", "toolchain"):
        with subprocess.Popen([*forge.command, "install", result, "--env=conda"]) as running:
            until(lambda part=part: any(ours.glob(f"{part}/lib/*")), "the first files")
            running.kill()
        assert not (ours / "manifest.json").exists()
        (ours / part / "mine").touch()
    install(result, "--env=conda")

    compiler = next(ours.glob("toolchain/libexec/gcc/*/*/cc1plus"))
    empty(compiler, (PREFIX / "bin/python").resolve())
    (ours / "toolchain.files").unlink()  # the first release kept none
    install(result)
    compile_it = [PREFIX / "bin/g++", "-shared", "-fPIC", "-xc++", "-", "-o", "out.so"]
    subprocess.run(compile_it, input=b"#include <vector>", env={}, check=True)
    assert len(list(ours.glob("*/mine"))) == 2

    for record in ours.glob("*.files"):
        record.unlink()
    monkeypatch.setenv("VLLM_FORGE_CACHE", "empty")
    install(result, "--offline")
