"""`plan` tries the user's patches if it has the source, and downloads nothing for that."""

import json
from pathlib import Path

import pytest
from support import tiny_vllm

from vllm_forge.matrix import catalog
from vllm_forge.sources import origin

ASCEND = ("--target=ascend-910b", "--kernels=prebuilt", "--vllm=0.23.0")
TARGETS = [ASCEND, ("--target=cpu-x86", "--isa=avx2", "--vllm=0.35.0")]
FITS = "--- /dev/null\n+++ b/vllm/added.py\n@@ -0,0 +1 @@\n+A = 1\n"
STALE = "--- a/setup.py\n+++ b/setup.py\n@@ -5,2 +5,3 @@\n not\n+new\n there\n"


def release(target):
    return target[-1].removeprefix("--vllm=")


@pytest.fixture
def plan(forge, monkeypatch, server):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{server.url}/empty")

    def run(patch, *words):
        Path("my.patch").write_text(patch)
        return forge("plan", "--patch=my.patch", "--json", *words)

    return run


@pytest.mark.parametrize("target", TARGETS)
def test_on_the_users_source(plan, target):
    fork = tiny_vllm.fork(Path("fork"), release(target))
    done = plan(STALE, *target, "--source", fork)
    assert (done.returncode, "Hunk 1 of my.patch" in done.stderr) == (5, True)
    assert json.loads(plan(FITS, *target, "--source", fork).stdout)["patches_tried"] is True
    assert not (fork / "vllm/added.py").exists()


@pytest.mark.parametrize("target", TARGETS)
def test_not_on_a_release_that_would_have_to_be_downloaded(plan, target):
    done = plan(STALE, *target)
    assert json.loads(done.stdout)["patches_tried"] is False
    assert "not tried" in done.stderr


@pytest.mark.toolchain
@pytest.mark.parametrize("target", TARGETS)
def test_on_a_release_in_the_cache(warm, plan, monkeypatch, target):
    origin.released("vllm", catalog.release(release(target)).source).fetch(warm)
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm.store.root))
    done = plan(STALE, *target)
    assert (done.returncode, "Hunk 1 of my.patch" in done.stderr) == (5, True)
