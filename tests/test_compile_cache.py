"""The same bytes from other caches, with and without a real Redis between them."""

import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import pytest
from conftest import sharing_downloads
from support.runs import KERNEL, Project, until

pytestmark = pytest.mark.toolchain


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def redis():
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    port = str(free_port())
    options = ("--bind", "127.0.0.1", "--port", port, "--save", "", "--requirepass", "s3cret")
    with subprocess.Popen(["redis-server", *options], stdout=subprocess.PIPE, text=True) as server:
        until(lambda: "Ready to accept" in server.stdout.readline(), "Redis")
        yield f"redis://s3cret@127.0.0.1:{port}"
        server.terminate()


@pytest.fixture
def project(tmp_path, warm_cache, tiny_index):
    """It has the name of each kind of header compiled in."""
    made = Project(tmp_path, warm_cache)
    made.append(KERNEL, "#include <Python.h>\n#include <torch/all.h>\n#include <vector>")
    lists = made.source / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("-mavx2", "-mavx2 -D_GLIBCXX_ASSERTIONS"))
    fails = "void std::__glibcxx_assert_fail(const char*, int, const char*, const char*) noexcept"
    made.append("csrc/cpu/cpu_attn.cpp", f"#include <vector>\n{fails} {{ __builtin_trap(); }}")
    made.append(KERNEL, "int first(std::vector<int>& items) { return items[0]; }")
    made.append(KERNEL, "const char* kernel() { return __FILE__; }")
    made.append(KERNEL, "const char* header() { return torch_header(); }")
    made.append(KERNEL, 'const char* date() { return __DATE__ " " __TIME__; }')
    return made


def test_the_same_inputs_give_the_same_bytes_anywhere(project, other_cache):
    here = project.build("--jobs", "1")
    there = project.build(
        "--jobs", "3", "--out", "there", VLLM_FORGE_CACHE=other_cache, TZ="XYZ-13:45", umask=0o077
    )
    assert here["wheels"] == there["wheels"]
    with zipfile.ZipFile(Path(here["path"], here["wheels"][0]["file"])) as wheel:
        library = wheel.read("vllm/_C_AVX2.abi3.so")
    for name in (f"\0vllm/{KERNEL}", "\0torch/include/ATen/Dispatch.h", "\0toolchain/"):
        assert name.encode() in library


def test_another_cache_finds_every_file_in_the_store(project, other_cache, redis, tmp_path):
    def afresh(cache, store):
        for kind in ("builds", "compiled"):
            shutil.rmtree(cache / kind, ignore_errors=True)
        return project.build(VLLM_FORGE_CACHE=cache, VLLM_FORGE_COMPILE_CACHE=store)["wheels"]

    plain = afresh(project.cache, "")
    total = len(project.compiled())
    (tmp_path / "first").mkdir()  # with its own compiler, where the shared cache has only a link
    assert afresh(sharing_downloads(tmp_path / "first"), redis) == plain
    assert afresh(other_cache, redis) == plain
    assert f"compile cache: {total} of {total} files found" in project.said
    assert not any("s3cret" in log.read_text() for log in other_cache.glob("logs/*"))

    # A miss is compiled with the other cache's precompiled header.
    project.append(KERNEL, "int edited;")
    edited = afresh(other_cache, redis)
    assert f"compile cache: {total - 1} of {total} files found" in project.said
    assert edited == project.build()["wheels"] != plain


@pytest.mark.parametrize("scheme", ["redis", "http"])
def test_a_store_that_is_down_costs_only_a_warning(project, scheme):
    project.build(VLLM_FORGE_COMPILE_CACHE=f"{scheme}://127.0.0.1:{free_port()}")
    assert "warning: the compile cache failed" in project.said


def test_a_folder_is_a_store_even_offline_and_damage_in_it_is_a_miss(project, tmp_path):
    store = {"VLLM_FORGE_COMPILE_CACHE": "my store"}
    wheels = project.build(**store)["wheels"]
    stored = [path for path in (tmp_path / "my store").glob("*/*") if path.is_file()]
    assert stored
    for path in stored:
        path.write_bytes(path.read_bytes()[:-9])
    for kind in ("builds", "compiled"):
        shutil.rmtree(project.cache / kind)
    assert project.build("--offline", **store)["wheels"] == wheels
    assert "compile cache: " in project.said
