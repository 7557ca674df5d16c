"""`--extra`. Small wheels on loopback stand in for the real ones, and for triton-cpu."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import installs, models
from support.installs import PREFIX, SITE
from support.wheels import make_wheel

from vllm_forge.installing import installation, packages

pytestmark = pytest.mark.slow


@pytest.fixture
def result(small_result, server):
    """The newest `sound` would need another version of a locked package."""
    installs.offer(server, "dep", "2")
    installs.offer(server, "codec", "1")
    installs.offer(server, "sound", "1", requires=["codec", "dep"])
    installs.offer(server, "sound", "2", requires=["dep>=2"])
    wheel = make_wheel(server.root / "releases", "triton", "3.8.0+cpu", {"triton/cpu.py": ""})
    link = f"triton @ {server.url}/releases/{wheel.name} ; platform_machine"
    return small_result(links={"triton": [f'{link} == "x86_64"', f'{link} == "other"']})


def held():
    return sorted(info.stem for info in SITE.glob("*.dist-info"))


def test_an_extra_is_locked_on_top_of_the_lock_and_stays(result, small_result, install, server):
    install(result)
    command = shlex.split(installation.find(PREFIX.absolute()).command_to_add("audio"))
    install(*command[2:])
    assert held() == ["codec-1", "dep-1", "sound-1", "vllm-1"]
    assert installation.find(PREFIX).command_to_add("audio") is None
    assert packages.read(PREFIX / "vllm-forge").extras_lock.count("--hash=sha256:") == 2

    (SITE / "codec/__init__.py").unlink()
    assert "repairing codec" in install(result, "--offline")
    installs.offer(server, "codec", "2")
    install(small_result("new", "dep more"), "--upgrade")
    assert held() == ["codec-1", "dep-1", "more-1", "sound-1", "vllm-1"]


@pytest.mark.parametrize("name", ["flashinfer", "adio"])
def test_an_extra_that_does_not_suit_names_those_that_do(result, install, name):
    assert "Choose from: audio, rust-frontend, triton." in install(result, "--extra", name, code=2)
    assert not PREFIX.exists()


def test_triton_comes_from_upstreams_address_and_is_held_to_its_hash(result, install, server):
    install(result, "--extra=triton,audio")
    assert "triton-3.8.0+cpu" in held()
    assert installation.find(PREFIX).command_to_add("triton") is None
    make_wheel(server.root / "releases", "triton", "3.8.0+cpu", {"triton/cpu.py": "other"})
    (SITE / "triton/cpu.py").unlink()
    shutil.rmtree("cache")
    assert "ash mismatch" in install(result, code=4)


def test_an_upgrade_to_a_result_without_the_extra_says_so(result, small_result, install):
    install(result, "--extra=triton")
    assert "leaving out the extra `triton`" in install(plain := small_result("plain"), "--upgrade")
    assert held() == ["dep-1", "vllm-1"]
    assert "does not name a triton-cpu wheel" in install(plain, "--extra=triton", code=2)


def test_speculation_is_refused_with_the_command_that_adds_triton(result, install, forge):
    record = json.loads((result / "manifest.json").read_text())
    stored = json.loads((Path(__file__).parent / "data/manifest-1.json").read_text())
    record["variants"] = [stored["variants"][0] | {"name": "avx2"}]
    (result / "manifest.json").write_text(json.dumps(record))
    install(result)
    words = ("serve", models.folder(models.SMALL), "--", "--uds=s", "--speculative-config={}")
    done = forge(*words)
    assert (done.returncode, f"install {result} --extra triton" in done.stderr) == (3, True)
    install(result, "--extra=triton")
    assert "served" in forge(*words).stderr


def test_an_image_holds_the_lock_of_its_extras(result, forge, install):
    made = json.loads(forge("image", result, "--engine=none", "--extra=audio", "--json").stdout)
    assert forge("install", Path(made["path"], "dependencies")).returncode == 0
    install(Path(made["path"], "result"), "--offline")
    assert held() == ["codec-1", "dep-1", "sound-1", "vllm-1"]
    assert "image PATH --extra audio,triton" in installation.find(PREFIX).command_to_add("triton")


def test_the_first_format_of_packages_json_opens():
    shutil.copy(Path(__file__).parent / "data/packages-1.json", packages.FILE_NAME)
    stored = packages.read(Path())
    assert (list(stored.pins), stored.extras) == (["six", "soxr"], {"audio": ("soxr",)})


def test_the_rust_front_end_comes_from_upstreams_wheel_unless_it_would_hide_a_change(
    small_result, install, server
):
    folder = small_result()
    record = json.loads((folder / "manifest.json").read_text())
    release, tag = record["vllm"], f"cp38-abi3-manylinux_2_28_{record['arch']}"
    files = {"vllm/vllm-rs": "#!/bin/sh\necho rust\n", "vllm/cuda.py": ""}
    server.offer("simple", "vllm", make_wheel(Path(), "vllm", release, files, tag=tag))
    (source := Path(f"vllm-{release}.tar.gz")).touch()
    server.offer("simple", "vllm", source)
    record["inputs"]["source"]["file"] = source.name
    patch = {"name": "mine", "origin": "user", "sha256": ""}
    (folder / "manifest.json").write_text(json.dumps(record | {"patches": [patch]}))
    assert "you may have changed" in install(folder, "--extra", "rust-frontend", code=2)
    (folder / "manifest.json").write_text(json.dumps(record | {"patches": []}))
    install(folder, "--extra", "rust-frontend")
    (SITE / "vllm/vllm-rs").unlink()
    install(folder)
    assert subprocess.check_output([SITE / "vllm/vllm-rs"]) == b"rust\n"
    assert not (SITE / "vllm/cuda.py").exists()
    assert "taken from vllm-" in next(SITE.glob("vllm_rs_prebuilt*/METADATA")).read_text()
