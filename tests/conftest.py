import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings
from support.loopback import Server

from vllm_forge import settings
from vllm_forge.cli.terminal import Plain
from vllm_forge.context import Context
from vllm_forge.envs import toolchain as toolchains
from vllm_forge.matrix import catalog

ROOT = Path(__file__).resolve().parents[1]
# Read before the tests hide the user's settings from the code under test.
USERS = settings.load({})
MIRRORS = {
    name: os.environ[name]
    for name in ("VLLM_FORGE_INDEX_URL", "VLLM_FORGE_CONDA_CHANNEL")
    if name in os.environ
}

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty working folder and cache, and no reaching for PyTorch's index."""
    for name in list(os.environ):
        if name.startswith(settings.PREFIX) and name not in MIRRORS:
            monkeypatch.delenv(name)
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_FORGE_TORCH_INDEX", "none")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def users_cache(monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(USERS.cache))


@pytest.fixture
def context():
    return lambda **flags: Context(settings.load(flags), Plain())


@pytest.fixture(scope="session")
def warm_cache(tmp_path_factory):
    """A cache of the tests' own, which shares only its downloads with the user's."""
    cache = tmp_path_factory.mktemp("warm cache")
    for shared in ("downloads", "uv"):
        (USERS.cache / shared).mkdir(parents=True, exist_ok=True)
        (cache / shared).symlink_to(USERS.cache / shared)
    return cache


@pytest.fixture(scope="session")
def toolchain(warm_cache):
    ctx = Context(USERS.model_copy(update={"cache": warm_cache}), Plain())
    return toolchains.prepare(ctx, catalog.targets()["cpu-x86"])


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "served") as running:
        yield running


def runner(*command):
    def run(*words):
        return subprocess.run([*command, *map(str, words)], capture_output=True, text=True)

    run.command = command
    return run


@pytest.fixture
def forge():
    return runner(Path(sys.executable).with_name("vllm-forge"))


@pytest.fixture(params=["vllm-forge", "invoke"])
def either(request, forge):
    """Each of the two entry points."""
    if request.param == "invoke":
        return runner(Path(sys.executable).with_name("invoke"), "--search-root", ROOT)
    return forge
