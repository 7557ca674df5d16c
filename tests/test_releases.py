"""The listed releases against their real sources, and listing another."""

import fnmatch
import json
import re
import shutil
from pathlib import Path

import pytest
from backports import tarfile
from packaging.version import Version

from vllm_forge.backends.ascend import schema as ascend
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.compile import seen
from vllm_forge.backends.cpu.release import torch_pin
from vllm_forge.cli import render
from vllm_forge.commands import matrix
from vllm_forge.envs import uv
from vllm_forge.matrix import catalog
from vllm_forge.sources import listing, tree

pytestmark = pytest.mark.toolchain
LISTED = cpu.releases(cpu.targets()["cpu-x86"])


def test_no_release_leaves_the_list():
    assert {f"0.{minor}.0" for minor in range(32, 37)} <= {release.version for release in LISTED}


@pytest.mark.parametrize("version", ["0.23.0", *(release.version for release in LISTED)])
def test_our_patches_apply(warm, tmp_path, version):
    """The oldest release that we take borrows the first listed recipe."""
    release = next(each for each in catalog.releases(cpu.CpuRelease) if each.version == version)
    steerings = (release.targets or LISTED[0].targets).values()
    listed = {name for steering in steerings for name in steering.patches}
    names = {name for name in listed if tree.covers(name, Version(version))}
    assert names == listed or not release.targets
    series = tree.series(
        [], sorted(names.union(*(s.patches for s in ascend.stacks() if s.stack.vllm == version)))
    )
    named = {name for steering in release.targets.values() for name in steering.add_sources}
    wanted = {"requirements/cpu.txt", *named, *(path for patch in series for path in patch.paths)}
    with tarfile.open(listing.fetch(warm, "vllm", release.source)) as tar:
        pattern = re.compile("|".join(map(fnmatch.translate, wanted)))
        members = (member for member in tar if pattern.match(member.name.partition("/")[2]))
        tar.extractall(tmp_path, members, filter="data")
    source = tmp_path / f"vllm-{version}"
    patched = tree.prepare(warm, tree.Source(source, f"part of {version}"), series).path
    assert "_cpu_variant" in (patched / "vllm/__init__.py").read_text()
    assert all((source / name).is_file() for name in named)
    assert torch_pin(source) == release.torch


def test_lock_lists_a_new_release(forge, warm_cache, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    monkeypatch.setenv("VLLM_FORGE_PATCH", "absent.patch")
    done = forge("lock", "--vllm", "0.31", "--out", ".", "--json")
    assert json.loads(done.stdout)["recipe"] == "0.32.0", done.stderr
    assert json.loads(done.stdout)["changed"] == {}
    made = catalog.read(Path("build_matrix/releases/0.31.0.toml"), cpu.CpuRelease)
    assert (made.torch, made.source.file) == ("2.13.0", "vllm-0.31.0.tar.gz")
    assert made.targets.keys() == cpu.targets().keys()
    for arch in ("x86_64", "aarch64"):
        lock = Path(f"build_matrix/locks/runtime-0.31.0-{arch}.txt").read_text()
        assert (uv.pins(lock)["torch"].version, "://" in lock) == ("2.13.0", False)


def test_lock_names_the_fingerprints_that_a_release_has_changed(context, warm_cache, monkeypatch):
    Path("seen").mkdir()
    shutil.copy(seen.FOLDER / "0.35.0.toml", "seen")
    monkeypatch.setattr(seen, "FOLDER", Path("seen"))
    result = matrix.lock(context(cache=warm_cache, vllm="0.36.0", out=Path.cwd()))
    changed = ["attention", "eight-bit", "formats", "replay", "amx-only-bfloat16"]
    assert (result["seen"], [*result["changed"]]) == ("0.35.0", changed)
    assert "  csrc/cpu/cpu_attn_vec.hpp::TileGemm82" in render.lock(result)
