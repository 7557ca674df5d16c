"""A wheel depends on its inputs, on all of them, and on nothing that an earlier build left."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT, runner
from support.runs import KERNEL, Project

from vllm_forge.backends.ascend.compile import kernels
from vllm_forge.backends.cpu import build as cpu_build
from vllm_forge.errors import CheckError
from vllm_forge.sources import patches, tree
from vllm_forge.store import digest
from vllm_forge.wheels.checks import Check

KINDS = (
    "unpacked",
    "sources",
    "metadata",
    "libraries",
    "compiled",
    "packaged",
    "wheels",
    "verdicts",
)


def library(made):
    with zipfile.ZipFile(Path(made["path"], made["wheels"][0]["file"])) as wheel:
        return wheel.read("vllm/_C_AVX2.abi3.so")


@pytest.mark.toolchain
def test_what_an_earlier_build_left_does_not_reach_a_wheel(tmp_path, warm_cache, tiny_index):
    project = Project(tmp_path, warm_cache)
    project.append(KERNEL, '#ifdef LEFT\nconst char* left() { return "left behind"; }\n#endif')
    lists = project.source / "CMakeLists.txt"
    sound = lists.read_text()
    forced = 'set(CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS} -DLEFT" CACHE STRING "" FORCE)\n'
    lists.write_text(sound.replace("find_package(Torch", forced + "find_package(Torch"))
    assert b"left behind" in library(project.build())
    lists.write_text(sound)
    assert b"left behind" not in library(project.build())

    # A compiler that is killed while it writes leaves an empty file that is newer than its source.
    open_gate = project.stall()
    running = project.start("--jobs", "1")
    project.stalled_compiler()
    emptied = list(warm_cache.glob("builds/*/build/CMakeFiles/_C_AVX2.dir/**/cpu_attn.cpp.o"))
    for path in emptied:
        path.write_bytes(b"")
    running.terminate()
    running.communicate(timeout=60)
    open_gate()
    assert emptied
    assert b"\0attention\0" in library(project.build())


@pytest.mark.parametrize(
    "changed",
    ["src/vllm_forge/wheels/elf.py", "src/vllm_forge/sources/patches.py", "recipes/ascend/new"],
)
def test_our_own_code_and_recipes_are_in_every_key(tmp_path, monkeypatch, changed):
    for folder in ("src", "patches", "recipes"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    code = "import pathlib, sys; from vllm_forge.store.cache import Store\n"
    code += "for kind in sys.argv[1:]: print(Store(pathlib.Path(), None).place(kind, 0))"
    places = runner(sys.executable, "-c", code, "downloads", *KINDS)
    before = set(places().stdout.splitlines())
    with (tmp_path / changed).open("a") as file:
        file.write("# changed\n")
    kept = before.intersection(places().stdout.splitlines())
    assert (len(before), [Path(path).parent.name for path in kept]) == (9, ["downloads"])


def test_the_version_of_auditwheel_is_in_every_key(monkeypatch):
    before, real = digest.toolkit_sha256(), digest.version
    monkeypatch.setattr(digest, "version", lambda name: "0" if name == "auditwheel" else real(name))
    assert digest.toolkit_sha256.__wrapped__() != before


def test_the_hosts_compiler_is_in_the_plugins_key(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    found = []
    for version in ("11", "12"):
        (tmp_path / "g++").write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / "g++").chmod(0o755)
        found.append(kernels._host_tools())
    assert found[0] != found[1]


def test_a_copy_is_not_taken_for_a_rename(context, tmp_path):
    (tmp_path / "source/vllm").mkdir(parents=True)
    (tmp_path / "source/vllm/a.py").write_text("A = 1\n")
    left = {}
    for verb in ("copy", "rename"):
        head = "diff --git a/vllm/a.py b/vllm/b.py\nsimilarity index 100%\n"
        Path("my.patch").write_text(f"{head}{verb} from vllm/a.py\n{verb} to vllm/b.py\n")
        changes = [patches.read(Path("my.patch"), "user")]
        made = tree.prepare(context(), tree.Source(tmp_path / "source", "key"), changes)
        left[verb] = digest.tree_files(made.path)
    assert left == {"copy": ["vllm/a.py", "vllm/b.py"], "rename": ["vllm/b.py"]}


@pytest.mark.toolchain
def test_a_wheel_that_failed_its_audit_is_made_again(build, monkeypatch):
    bad = [Check(name="audit.elf", status="failed", reason="spoilt")]
    with monkeypatch.context() as patched:
        patched.setattr(cpu_build.CpuBuild, "audit", lambda *_: bad)
        with pytest.raises(CheckError, match="spoilt"):
            build(build_number=42)
    build(build_number=42)
    assert "Linking CXX" in build.ctx.log.path.read_text()
