"""Locks whose torch comes from an index of CPU builds, with the real uv."""

import platform
import sys
from pathlib import Path

import pytest
from support.wheels import make_wheel

from vllm_forge.envs import uv
from vllm_forge.envs.python import Python
from vllm_forge.errors import DownloadError
from vllm_forge.network import indexes

PYTHON = Python(Path(sys.executable), platform.python_version())


@pytest.fixture
def offer(server, tmp_path, monkeypatch):
    """Put a wheel in an index, and return its line of a lock."""
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{server.url}/main")
    monkeypatch.setattr(indexes, "TORCH_CPU_INDEX", f"{server.url}/cpu")

    def run(index, name, version, requires=()):
        files = {f"{name}.py": f"# {index}"}
        wheel = make_wheel(tmp_path / index, name, version, files, requires=requires)
        sha256 = server.offer(index, name, wheel)
        with (server.root / index / "index.html").open("a") as flat:
            flat.write(f'<a href="{name}/{wheel.name}">{wheel.name}</a>')
        return f"{name}=={version} \\\n    --hash=sha256:{sha256}\n"

    return run


def install(ctx, lock):
    site = Path("site").absolute()
    uv.install_lock(ctx, PYTHON.executable, lock, "torch", options=["--target", site])
    return {path.stem: path.read_text()[2:] for path in site.glob("*.py")}


@pytest.mark.parametrize("form", ["{}/cpu", "flat+{}/cpu/"])
def test_the_family_keeps_its_tested_versions_where_they_fit(context, server, offer, form):
    tested = "".join(offer("main", name, "1.0") for name in uv.TORCH_FAMILY)
    expected = offer("cpu", "torch", "1.0+cpu")
    expected += offer("cpu", "torchaudio", "1.0")  # as on Arm, where some have no label
    offer("cpu", "torchcodec", "1.0+cpu", ["torch==0.9"])
    expected += offer("cpu", "torchcodec", "1.1+cpu")
    offer("cpu", "torchvision", "1.0")
    expected += offer("cpu", "torchvision", "1.0+cpu")
    for name in ("torch", "torchaudio", "torchvision"):
        offer("cpu", name, "1.1+cpu")
    ctx = context(torch_index=form.format(server.url))
    lock = uv.resolve(ctx, uv.TORCH_FAMILY, PYTHON, "linux", tested)
    versions = [{name: pin.version for name, pin in uv.pins(t).items()} for t in (lock, expected)]
    assert versions[0] == versions[1]
    assert not any(digest in lock for pin in uv.pins(tested).values() for digest in pin.hashes)
    assert install(ctx, lock) == dict.fromkeys(uv.TORCH_FAMILY, "cpu")


def test_a_failed_probe_does_not_keep_a_lock_from_the_cpu_index(context, server, offer):
    lock = offer("cpu", "torch", "1.0+cpu") + offer("main", "other", "1.0")
    with pytest.raises(DownloadError, match="torch"):
        install(context(torch_index="none"), lock)
    ctx, server.faults = context(torch_index="auto"), [503]
    assert uv.torch_index(ctx) is None
    assert install(ctx, lock) == {"torch": "cpu", "other": "main"}


def test_a_main_index_with_the_cpu_builds_needs_no_other(context, server, offer):
    lock = offer("main", "torch", "1.0+cpu")
    assert install(context(torch_index="auto"), lock) == {"torch": "main"}
    assert not [path for path, _ in server.requests if path.startswith("/cpu")]
