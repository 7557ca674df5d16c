"""Finding Pythons, and choosing where torch comes from."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support.cann import write

from vllm_forge import data
from vllm_forge.envs import conda, python, uv
from vllm_forge.errors import HostError
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import CondaLock
from vllm_forge.network import indexes

MINOR = "{}.{}".format(*sys.version_info)
BASE = Path(sys._base_executable).resolve()
PYENV = shutil.which("pyenv")


@pytest.fixture
def pyenv_root(tmp_path, monkeypatch):
    """A host with no Python of any kind."""
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(os, "defpath", str(tmp_path / "bin"))
    return tmp_path / "pyenv"


def place(link):
    link.parent.mkdir(parents=True)
    link.symlink_to(BASE)


def test_auto_takes_pyenv_then_the_system_then_conda(context, pyenv_root, tmp_path):
    def chosen():
        ctx = context()
        return python.choose(ctx, [MINOR]).provider, ctx.choices["env"]

    assert chosen() == ("conda", "conda")
    place(tmp_path / f"bin/python{MINOR}")
    assert chosen() == ("system", "system")
    place(pyenv_root / f"versions/{MINOR}.0/bin/python")
    assert chosen() == ("pyenv", "pyenv")


@pytest.mark.parametrize("provider", ["pyenv", "system"])
def test_an_explicit_provider_never_falls_back(context, pyenv_root, provider):
    with pytest.raises(HostError) as raised:
        python.choose(context(env=provider), [MINOR])
    assert "--env conda" in raised.value.advice


def test_a_python_of_another_version_is_not_taken_at_its_name(context, pyenv_root, tmp_path):
    place(tmp_path / "bin/python3.99")
    with pytest.raises(HostError):
        python.choose(context(env="system", python="3.99"), ["3.99"])


@pytest.mark.skipif(not PYENV, reason="needs pyenv")
def test_pyenv_installs_a_missing_python(context, tmp_path, monkeypatch):
    # The real pyenv, with a definition that links a Python into place instead of compiling one.
    (tmp_path / "definitions").mkdir()
    (tmp_path / f"definitions/{MINOR}.999").write_text(
        f'mkdir -p "$PREFIX_PATH/bin"; ln -s "{BASE}" "$PREFIX_PATH/bin/python"\n'
    )
    monkeypatch.setenv("PYTHON_BUILD_DEFINITIONS", str(tmp_path / "definitions"))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    ctx = context(env="pyenv")
    choice = python.choose(ctx, [MINOR])
    assert choice.found is None
    assert python.provide(ctx, choice).executable == BASE
    assert (tmp_path / f"pyenv/versions/{MINOR}.999").is_dir()


def test_auto_takes_the_torch_index_only_if_it_answers(context, server, monkeypatch):
    monkeypatch.setattr(indexes, "TORCH_CPU_INDEX", server.url)
    ctx = context(torch_index="auto")
    assert (uv.torch_index(ctx), ctx.choices["torch_index"]) == (None, "none")
    assert uv.torch_index(context(torch_index=server.url)) == server.url
    server.offer("", "torch", Path(__file__))
    assert uv.torch_index(context(torch_index="auto")) == server.url


@pytest.mark.parametrize("path", sorted(data.LOCKS.glob("python-*.toml")), ids=lambda p: p.stem)
def test_no_python_brings_icu(path):
    lock = catalog.conda_lock(path.stem)
    assert "icu" not in [package.name for package in lock.packages]
    assert "icu <0" in lock.specs


def test_a_relock_keeps_a_package_out(context, server):
    rows = [("sqlite", "2", ["icu"]), ("sqlite", "1", []), ("icu", "78", [])]
    same = {"build": "0", "build_number": 0, "sha256": "0" * 64, "size": 1}
    listed = {
        f"{name}-{version}-0.conda": same | {"name": name, "version": version, "depends": depends}
        for name, version, depends in rows
    }
    for subdir, packages in (("linux-64", listed), ("noarch", {})):
        repodata = {"info": {"subdir": subdir}, "packages.conda": packages}
        write(server.root / "c" / subdir / "repodata.json", json.dumps(repodata))
    lock = CondaLock(schema_version=1, subdir="linux-64", specs=("sqlite", "icu <0"))
    solved = conda.solve(context(conda_channel=f"{server.url}/c"), lock)
    assert [package.file for package in solved.packages] == ["sqlite-1-0.conda"]
