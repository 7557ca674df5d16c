"""The whole pipeline up to the audit, with the real toolchain, on a tiny vLLM."""

import ctypes
import difflib
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from support import tiny_vllm
from support.runs import KERNEL, Project
from support.wheels import library

from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.compile import bundled_libraries
from vllm_forge.errors import BuildError, CheckError, RequestError
from vllm_forge.wheels import elf, manifest, result
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.wheel import open_wheel

pytestmark = pytest.mark.toolchain


def patch(file, old, new):
    before = tiny_vllm.FILES[file]
    sides = (text.splitlines(keepends=True) for text in (before, before.replace(old, new)))
    Path("my.patch").write_text("".join(difflib.unified_diff(*sides, f"a/{file}", f"b/{file}")))
    return ["my.patch"]


def kernel_patch(statement):
    return patch("csrc/cpu/activation.cpp", "  return 1;", statement)


@pytest.mark.quick
def test_a_result_is_whole(build, forge):
    folder, record = build(isa="all")
    assert folder == Path("dist/cpu-x86/0.35.0+cpu-x86_64").absolute()
    name = "vllm-0.35.0+cpu-cp311-abi3-manylinux_2_28_x86_64.whl"
    assert {p.name for p in folder.iterdir()} == {
        name,
        "manifest.json",
        "requirements.lock",
        "junit.xml",
        "SHA256SUMS",
    }
    assert manifest.read(folder) == record
    assert (record.torch.version, record.torch.flavour) == ("2.14.0+cpu", "cpu")
    assert record.variants[0].compiled_with == ("-mf16c", "-mavx2", "-mfma")
    assert {c.name: c.status for c in record.checks}["serve.chat"] == "not_run"
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    assert int(suite.get("tests")) - int(suite.get("skipped")) == 5

    wheel = open_wheel(folder / name)
    assert wheel.requirements[0] == "torch==2.14.0"
    assert len(wheel.requirements) == 2
    assert wheel.requirements[1].startswith("pandas; ")
    assert wheel.metadata.get_all("Provides-Extra") == ["bench", "video"]
    assert {"vllm/tuning.json", "vllm/libs/libtcmalloc_minimal.so.4"} <= wheel.files
    assert any(file.startswith("vllm.libs/libnuma-") for file in wheel.files)
    with zipfile.ZipFile(wheel.path) as archive:
        assert b"_cpu_variant.only_with" in archive.read("vllm/probing.py")
        assert b"vllm = vllm:main" in archive.read("vllm-0.35.0+cpu.dist-info/entry_points.txt")

    info = "vllm-0.35.0+cpu.dist-info"
    bill = wheel.text(f"{info}/sboms/vllm-forge.cdx.json")
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(bill) is None
    assert validator.validate_str(bill.replace('"library"', '"nonsense"')) is not None
    assert {part["name"] for part in json.loads(bill)["components"]} == {"gperftools", "libnuma"}
    assert "LESSER" in wheel.text(f"{info}/licenses/bundled/libnuma/LICENSE.LGPL2.1")
    assert "Google" in wheel.text(f"{info}/licenses/bundled/gperftools/COPYING")
    assert wheel.metadata["License-Expression"] == "MIT AND BSD-3-Clause AND LGPL-2.1-only"
    assert all(
        f"{info}/licenses/{n}" in wheel.files for n in wheel.metadata.get_all("License-File")
    )

    lock = (folder / "requirements.lock").read_text()
    assert lock.startswith("torch==2.14.0+cpu \\\n    --hash=sha256:")
    for text in (lock, (folder / "manifest.json").read_text(), build.ctx.log.path.read_text()):
        assert "s3cret" not in text
    assert forge("audit", folder).returncode == 0
    with (folder / name).open("ab") as file:
        file.write(b"x")
    assert forge("audit", folder).returncode == 6


def test_the_same_request_again_runs_nothing_and_loses_nothing(build):
    folder, first = build()
    (folder / "notes.txt").write_text("mine")
    elsewhere = Check(name="generate.avx2", status="passed", cpu="another")
    result.add_checks(build.ctx.store, folder, [elsewhere])
    _, second = build()
    assert not build.ctx.log.used
    assert second.wheels == first.wheels
    assert [check for check in second.checks if check.name == elsewhere.name] == [elsewhere]
    assert (folder / "notes.txt").read_text() == "mine"
    assert list(folder.parent.iterdir()) == [folder]


def test_a_patch_recompiles_one_file_and_changes_the_version(build):
    build(build_number=7)
    _, record = build(patch=kernel_patch("  return 2;"))
    assert record.version.startswith("0.35.0+cpu.avx2.p")
    compiled = [
        line for line in build.ctx.log.path.read_text().splitlines() if "Building CXX" in line
    ]
    assert [Path(line).name for line in compiled] == ["activation.cpp.o"]


def test_a_compile_error_is_shown_and_nothing_is_published(build):
    with pytest.raises(BuildError, match=r"activation\.cpp:2:\d+: error: .*nonsense"):
        build(patch=kernel_patch("  return nonsense;"))
    assert not Path("dist").exists()


def test_a_failed_build_is_explained(warm_cache, tiny_index, tmp_path):
    project = Project(tmp_path, warm_cache)
    project.append(KERNEL, "#include <Python.h>\n#include <torch_npu/csrc/stream.h>")
    running = project.start()
    output, said = running.communicate()
    assert (running.returncode, "Likely cause: The plugin's build" in said) == (5, True)
    assert json.loads(output)["findings"][0]["kind"] == "ascend-torch-npu-headers"


def test_a_wheel_without_its_kernels_is_not_published(build):
    old = "  install(TARGETS ${name} LIBRARY DESTINATION vllm COMPONENT ${name})"
    with pytest.raises(CheckError, match="promises the avx2 kernels"):
        build(patch=patch("CMakeLists.txt", old, old.replace("vllm", "elsewhere")))
    assert not Path("dist").exists()


def test_a_wheel_that_needs_a_newer_system_is_not_published(build):
    call = 'void too_new() __asm__("_ZSt21ios_base_library_initv"); too_new(); return 1;'
    with pytest.raises(CheckError, match=r"GLIBCXX_3\.4\.32"):
        build(patch=kernel_patch(call))
    assert not Path("dist").exists()


def test_a_folder_that_is_not_ours_is_not_replaced(build):
    folder = Path("dist/cpu-x86/0.35.0+cpu.avx2-x86_64")
    folder.mkdir(parents=True)
    with pytest.raises(RequestError, match="is not a result"):
        build()


@pytest.mark.skipif(
    not any(Path("/usr/include").glob("python3.1[123]")), reason="needs python3-dev"
)
def test_the_distributions_own_python_builds(build, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    _, record = build(env="system")
    assert Path(f"/usr/bin/python{record.requires.python}").exists()


def test_a_conda_python_builds_for_every_python(build, tmp_path):
    folder, record = build(env="conda", python="3.13")
    assert folder.name.endswith("-py313")
    assert record.toolchain["python"].startswith("3.13.")
    with zipfile.ZipFile(folder / record.wheels[0].file) as archive:
        module = ctypes.PyDLL(archive.extract("vllm/spinloop.abi3.so", tmp_path))
    if sys.version_info < (3, 12):  # later ones count no references to False
        before = sys.getrefcount(False)
        for _ in range(1000):
            module.no()
        assert sys.getrefcount(False) > before + 900


THROWS = """
#include <exception>
#include <sstream>
#include <bits/functexcept.h>
static int alive;
struct Counted { Counted() { ++alive; } ~Counted() { --alive; } };
extern "C" int trial() {
  std::exception_ptr kept;
  try { throw Counted(); } catch (...) { auto first = std::current_exception(); kept = first; }
  int result = alive;
  kept = nullptr;
  try { std::__throw_bad_array_new_length(); } catch (std::exception&) { result += 100; }
  std::stringstream text;
  text << "longer than a short string";
  return result + 10 * alive + 1000 * (text.str() == text.rdbuf()->str() ? text.str().size() : 0);
}
"""


def test_a_library_runs_on_our_functions_in_place_of_new_libstdcxx(
    context, warm_cache, toolchain, tmp_path
):
    compat = bundled_libraries.portable(context(cache=warm_cache), toolchain) / "libforge_compat.so"
    path = library(toolchain, tmp_path, THROWS, "-std=c++20", "-fno-inline")
    readelf = [toolchain.tool("readelf"), "-V", path]
    assert "CXXABI_1.3.13" in subprocess.check_output(readelf, text=True)
    elf.drop_version_needs(path, elf.exports(compat))
    versions = subprocess.check_output(readelf, text=True)
    assert "CXXABI_1.3.13" not in versions
    assert "GLIBCXX_3.4.29" not in versions
    # Loading libstdc++ first and ours globally makes ours win, as where libstdc++ lacks them.
    code = (
        "import ctypes, os, sys; ctypes.CDLL('libstdc++.so.6', os.RTLD_NOW)\n"
        "ctypes.CDLL(sys.argv[1], os.RTLD_GLOBAL); print(ctypes.CDLL(sys.argv[2]).trial())"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code, compat, path])) == 26101


def test_a_library_keeps_its_own_definitions_beside_another_release(toolchain, tmp_path):
    source = """
inline int release() { return %d; }
template <int> int patch = %d;
extern "C" int trial() { return release() + patch<0>; }
"""
    paths = []
    for name, numbers in {"theirs": (100, 1), "ours": (200, 2)}.items():
        (tmp_path / name).mkdir()
        paths.append(library(toolchain, tmp_path / name, source % numbers, "-fno-inline"))
    code = (
        "import ctypes, os, sys; ctypes.CDLL(sys.argv[1], os.RTLD_GLOBAL)\n"
        "print(ctypes.CDLL(sys.argv[2]).trial())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code, *paths])) == 101
    elf.bind_to_itself(paths[1])
    assert int(subprocess.check_output([sys.executable, "-c", code, *paths])) == 202


WAITS = """
#include <condition_variable>
#include <thread>
extern "C" int trial() {
  std::mutex mutex;
  std::condition_variable changed;
  int value = 0;
  std::unique_lock lock(mutex);
  std::thread other([&] { std::lock_guard held(mutex); value = 42; changed.notify_one(); });
  changed.wait(lock, [&] { return value != 0; });
  other.join();
  return value;
}
"""


def test_threads_wait_without_a_new_libstdcxx(toolchain, tmp_path):
    compat = recipe.FOLDER / "src/cxx_compat.cpp"
    path = library(toolchain, tmp_path, WAITS, compat, "-pthread", "-Wl,-Bsymbolic")
    versions = subprocess.check_output([toolchain.tool("readelf"), "-V", path], text=True)
    assert "GLIBCXX_3.4.30" not in versions
    code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).trial())"
    assert int(subprocess.check_output([sys.executable, "-c", code, path], timeout=60)) == 42
