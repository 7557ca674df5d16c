"""A package that requires vLLM gets our wheel, with the real uv and an index on loopback."""

import json
import platform
import sys
from pathlib import Path

import pytest
from support import installs, tiny_vllm
from support.listed import listed_stack
from support.wheels import make_wheel

from vllm_forge.backends.ascend import lock as ascend_lock
from vllm_forge.backends.ascend import schema as ascend
from vllm_forge.backends.ascend.releases.plugin import Plugin
from vllm_forge.envs import extras, runtime, uv
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.envs.python import Python
from vllm_forge.errors import CheckError, RequestError
from vllm_forge.matrix import catalog

PYTHON = Python(Path(sys.executable), platform.python_version())
X86 = catalog.platforms()["x86_64"]
OURS = OwnWheel("vllm", "0.35.0", ("audio",), ('sound; extra == "audio"',))


@pytest.fixture
def offer(server, monkeypatch):
    """The index has its own vLLM, which needs CUDA."""
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{server.url}/simple")
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(Path("my 缓存").absolute()))

    def run(name, version, *requires):
        wheel = make_wheel(Path(), name.replace("-", "_"), version, {}, requires=requires)
        server.offer("simple", name, wheel)

    for version in ("0.23.0", "0.35.0", "0.99.0"):
        run("vllm", version, "cuda")
    run("vllm-ascend", "0.23.0", "cuda")
    run("cuda", "1")
    run("sound", "1")
    return run


def versions(lock):
    assert lock == "".join(pin.text for pin in uv.pins(lock).values())
    return {name: pin.version for name, pin in uv.pins(lock).items()}


@pytest.fixture
def lock(context):
    def run(own=OURS):
        release = catalog.release("0.35.0")
        return versions(runtime.lock(context(), ["plugin"], PYTHON, X86, release, None, own))

    return run


@pytest.mark.parametrize("needs", ["vllm", "vLLM==0.35.0", "vllm>=0.30,<0.36"])
def test_our_wheel_meets_the_requirement(offer, lock, needs):
    offer("plugin", "1", needs)
    assert lock() == {"plugin": "1"}


def test_a_release_candidate_meets_it(offer, lock):
    offer("plugin", "1", "vllm>=0.30")
    assert lock(OwnWheel("vllm", "0.37.0rc1")) == {"plugin": "1"}


def test_the_plugins_version_is_one_that_fits_ours(offer, lock):
    offer("plugin", "1", "vllm>=0.30")
    offer("plugin", "2", "vllm>=0.99")
    assert lock() == {"plugin": "1"}


def test_a_plugin_for_another_vllm_is_refused(offer, lock):
    offer("plugin", "2", "vllm>=0.99")
    with pytest.raises(RequestError, match=r"(?s)vllm 0\.35\.0.*plugin.*vllm>=0\.99"):
        lock()


def test_an_extra_is_that_of_our_wheel(offer, lock, capsys):
    offer("plugin", "1", "vllm[audio,absent]")
    assert lock() == {"plugin": "1", "sound": "1"}
    assert "vllm 0.35.0 has no extra `absent`" in capsys.readouterr().err


def test_the_lock_of_an_extra(offer, context):
    offer("plugin", "1", "vllm[audio]<0.36", "vllm-ascend")
    offer("plugin", "2", "vllm>=0.99")
    own = [OURS, OwnWheel("vllm-ascend", "0.23.0")]
    found = extras.lock(context(), {"bench": ("plugin",)}, "", PYTHON, X86, own=own)
    assert versions(found) == {"plugin": "1", "sound": "1"}


def test_the_lock_of_an_ascend_stack(offer, context):
    listed = listed_stack("0.23.0")
    plugin = Plugin(None, [], listed.stack, (), {}, listed)
    source = tiny_vllm.write(Path("plugin"), {"requirements.txt": "vllm-ascend==0.23.0\nplugin\n"})
    offer("plugin", "1", "vllm==0.23.0", "vllm_ascend>=0.23")
    target = ascend.targets()["ascend-910b"]
    found = ascend_lock.make(
        context(), target, plugin, X86, PYTHON, ["sound"], source, OwnWheel("vllm", "0.23.0")
    )
    assert (versions(found.text), found.unresolved) == ({"plugin": "1", "sound": "1"}, ())


@pytest.mark.toolchain
def test_the_audit_refuses_a_lock_with_a_second_vllm(make_result, forge):
    done = forge("audit", make_result(lock="vllm==0.35.0 \\\n    --hash=sha256:00\n"), "--json")
    failed = [check for check in json.loads(done.stdout)["checks"] if check["status"] == "failed"]
    assert (done.returncode, [check["name"] for check in failed]) == (6, ["audit.one_vllm"])


@pytest.mark.toolchain
def test_a_build_with_such_a_lock_publishes_nothing(build, monkeypatch):
    made = runtime.lock
    monkeypatch.setattr(runtime, "lock", lambda *given: made(*given) + "vllm==0.35.0\n")
    with pytest.raises(CheckError, match=r"pins vllm 0\.35\.0"):
        build()
    assert not Path("dist").exists()


def test_an_earlier_result_with_such_a_lock_installs_only_its_own(small_result, install, server):
    result = small_result(dependency="dep vllm==2")
    (server.root / "simple/vllm/vllm-2-py3-none-any.whl").unlink()
    assert "pins a second vLLM" in install(result)
    assert sorted(info.stem for info in installs.SITE.glob("*.dist-info")) == ["dep-1", "vllm-1"]
    assert "repairing" not in install(result)
