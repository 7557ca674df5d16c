"""`develop` on a tiny fork, with the real toolchain."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import tiny_vllm
from support.runs import KERNEL

from vllm_forge.store.digest import tree_sha256

pytestmark = pytest.mark.toolchain
TORCH = """
class cpu:
    get_capabilities = lambda: dict.fromkeys(["avx2", "f16c", "fma3"], True)
"""
"""The tiny torch has only what a build reads. This is what `import vllm` asks of it."""
CALL = (
    "import ctypes, os, vllm, torch\n"
    "for name in ('c10', 'torch_cpu'): ctypes.CDLL(f'{torch.__path__[0]}/lib/lib{name}.so', 256)\n"
    "print(ctypes.CDLL(os.path.dirname(vllm.__file__) + '/_C_AVX2.abi3.so').activation())"
)


class Checkout:
    def __init__(self, folder, cache, index):
        self.source, self.prefix = tiny_vllm.fork(folder / "my fork"), folder / "env"
        self.mirror = self.prefix / "vllm-forge/develop/source"
        self.variables = {"VLLM_FORGE_CACHE": str(cache), "VLLM_FORGE_TORCH_INDEX": index}
        self.variables["VLLM_FORGE_ASCEND_INDEX"] = "none"

    def develop(self, *words, code=0):
        argv = [sys.executable, "-m", "vllm_forge", "develop", "--isa", "avx2", "--json"]
        argv += ["--source", self.source, "--prefix", self.prefix, *words]
        done = subprocess.run(argv, env=os.environ | self.variables, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    def python(self, code, **variables):
        """In the checkout, where Python would find the unsteered package first."""
        done = subprocess.run(
            [self.prefix / "bin/python", "-c", code],
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables,
            cwd=self.source,
            capture_output=True,
            text=True,
        )
        return done.stdout.strip() if done.returncode == 0 else done.stderr


@pytest.fixture(scope="module")
def made(tmp_path_factory, warm_cache, tiny):
    checkout = Checkout(tmp_path_factory.mktemp("develop"), warm_cache, tiny[1])
    checkout.first = checkout.develop()
    (next(checkout.prefix.glob("lib/*/site-packages/torch")) / "__init__.py").write_text(TORCH)
    yield checkout
    shutil.rmtree(checkout.prefix)


@pytest.fixture
def checkout(made):
    """As it was made."""
    shutil.rmtree(made.source)
    tiny_vllm.fork(made.source)
    made.develop()
    return made


def returning(value, before=""):
    return f'{before}\nextern "C" int activation() {{ return {value}; }}\n'


def backdated(path, text):
    """As `mv`, `cp -p` and `tar` leave a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (1e9, 1e9))


def is_stopped_by(checkout, name):
    said = checkout.python(CALL)
    return f"ImportError: {checkout.source / name} has changed" in said


def test_the_checkout_is_only_read_and_the_steering_applies(checkout):
    tiny_vllm.write(checkout.source, {"vllm.egg-info/PKG-INFO": "Name: vllm\nVersion: 0.35.0\n"})
    before = tree_sha256(checkout.source)
    assert checkout.develop()["compiled"] == []
    assert checkout.python(CALL) == "1"
    assert tree_sha256(checkout.source) == before
    assert not list(checkout.source.rglob("__pycache__"))
    version = "import importlib.metadata as m; print(m.version('vllm'))"
    assert checkout.python(version) == "0.35.0+cpu.avx2.develop" == checkout.first["version"]
    text = "import vllm; print(open(vllm.__path__[0] + '/probing.py').read())"
    assert "_cpu_variant.only_with" in checkout.python(text)


def test_a_python_edit_is_live_at_once(checkout):
    package = checkout.source / "vllm"
    (package / "__init__.py").write_text("EDITED = 1\n")
    (package / "new").mkdir()
    (package / "new/module.py").write_text("ADDED = 2\n")
    assert (
        checkout.python("import vllm.new.module as m, vllm; print(vllm.EDITED, m.ADDED)") == "1 2"
    )

    # A file that the steering rewrites, and one that it has to rewrite from now on.
    (package / "new/module.py").write_text("import torch\nX = torch.cpu._is_avx512_supported\n")
    with (package / "probing.py").open("a") as file:
        file.write("MINE = 3\n")
    text = "import vllm; print(open(vllm.__path__[0] + '/%s').read())"
    assert "only_with('avx512'" in checkout.python(text % "new/module.py")
    assert all(word in checkout.python(text % "probing.py") for word in ("MINE", "only_with"))

    shutil.rmtree(package / "new")
    assert "No module named 'vllm.new'" in checkout.python("import vllm.new")


def test_an_edit_that_defeats_the_steering_stops_the_import_until_it_is_undone(checkout):
    platform = checkout.source / "vllm/platforms/cpu.py"
    platform.write_text(tiny_vllm.PLATFORM.replace("import_kernels", "renamed"))
    assert "step `load-variant` did not take effect" in checkout.python("import vllm")
    assert "load-variant" in checkout.develop(code=5)["error"]["message"]
    platform.write_text(tiny_vllm.PLATFORM)
    assert checkout.python(CALL) == "1"


def test_a_kernel_edit_compiles_only_that_file(checkout):
    kernel = checkout.source / KERNEL
    kernel.write_text('extern "C" int activation() { return nonsense; }\n')
    assert f"{kernel}:1:" in checkout.develop(code=5)["error"]["message"]
    kernel.write_text('extern "C" int activation() { return 7; }\n')
    assert checkout.develop()["compiled"] == [KERNEL]
    assert checkout.python(CALL) == "7"


@pytest.mark.parametrize("name", [KERNEL, "csrc/cpu/value.h", "vendor/value.h", "vllm/value.h"])
def test_a_file_that_comes_back_with_an_older_date_is_compiled(checkout, name):
    def put(value):
        text = returning(value) if name == KERNEL else f"#define VALUE {value}\n"
        backdated(checkout.source / name, text)

    (checkout.source / KERNEL).write_text(returning("VALUE", f'#include "{name}"'))
    put(2)
    checkout.develop()
    assert checkout.python(CALL) == "2"
    put(3)
    assert is_stopped_by(checkout, name)
    assert checkout.develop()["compiled"] == [KERNEL]
    assert checkout.python(CALL) == "3"


def test_what_cmake_reads_counts_whatever_its_date(checkout):
    lists = """
include(cmake/more.cmake)
execute_process(COMMAND sh ${CMAKE_SOURCE_DIR}/tools/tens.sh OUTPUT_VARIABLE tens)
string(STRIP ${tens} tens)
file(WRITE ${CMAKE_SOURCE_DIR}/csrc/cpu/made.h "#define VALUE ${tens}${ones}")
"""
    top = checkout.source / "CMakeLists.txt"
    backdated(
        top, top.read_text().replace("include(FetchContent)", lists + "include(FetchContent)")
    )
    (checkout.source / KERNEL).write_text(returning("VALUE", '#include "made.h"'))
    backdated(checkout.source / "tools/tens.sh", "echo 1")
    backdated(checkout.source / "cmake/more.cmake", "set(ones 1)")
    checkout.develop()
    for name, text, value in [
        ("cmake/more.cmake", "set(ones 2)", "12"),
        ("tools/tens.sh", "echo 3", "32"),
    ]:
        backdated(checkout.source / name, text)
        assert is_stopped_by(checkout, name)
        checkout.develop()
        assert checkout.python(CALL) == value
    # What CMake no longer writes does not hide a header of the checkout.
    tiny_vllm.write(checkout.source, {top.name: tiny_vllm.CMAKE, "made.h": "#define VALUE 4"})
    checkout.develop()
    assert checkout.python(CALL) == "4"


def test_a_new_header_that_hides_another_is_compiled(checkout):
    tiny_vllm.write(
        checkout.source,
        {"value.h": "#define VALUE 2", KERNEL: returning("VALUE", '#include "value.h"')},
    )
    checkout.develop()
    backdated(checkout.source / "csrc/cpu/value.h", "#define VALUE 3")
    assert is_stopped_by(checkout, "csrc/cpu/value.h")
    assert checkout.develop()["compiled"] == [KERNEL]
    assert checkout.python(CALL) == "3"


def test_the_import_follows_branches_and_develop_follows_tags(checkout):
    def git(*words):
        who = ("-c", "user.name=A", "-c", "user.email=a@example.invalid")
        subprocess.run(["git", *who, *words], cwd=checkout.source, check=True, capture_output=True)

    git("init", "-b", "first")
    git("add", ".")
    git("commit", "-m", "First")
    git("switch", "-c", "second")
    (checkout.source / KERNEL).write_text(returning(2))
    git("commit", "-am", "Second")
    assert is_stopped_by(checkout, KERNEL)
    command = shlex.split(checkout.python(CALL).split("`")[-2])
    git("switch", "first")
    (checkout.source / "csrc/cpu/.activation.cpp.swp").write_text("An editor's.")
    assert checkout.python(CALL) == "1"
    assert checkout.develop()["compiled"] == []
    git("switch", "second")
    subprocess.run(
        [sys.executable, "-m", "vllm_forge", *command[1:]],
        env=os.environ | checkout.variables,
        check=True,
    )
    assert checkout.python(CALL) == "2"
    git("tag", "v0.35.1")
    assert checkout.develop()["version"] == "0.35.1+cpu.avx2.develop"
    assert checkout.python("from vllm._version import version; print(version)") == "0.35.1"


def test_a_failed_compile_leaves_the_kernels_of_the_earlier_content(checkout):
    before = {name: (checkout.source / name).read_text() for name in (KERNEL, "csrc/helper.cpp")}
    lists = checkout.source / "CMakeLists.txt"
    before["CMakeLists.txt"] = lists.read_text()
    failing = "add_custom_command(TARGET _C_AVX2 POST_BUILD COMMAND false)\n  return()"
    lists.write_text(lists.read_text().replace("return()", failing))
    (checkout.source / KERNEL).write_text(returning(2))
    checkout.develop(code=5)
    assert is_stopped_by(checkout, "CMakeLists.txt")
    for name, text in before.items():
        backdated(checkout.source / name, text)
    assert checkout.python(CALL) == "1"
    (checkout.source / "csrc/helper.cpp").write_text("int other;")
    checkout.develop()
    assert checkout.python(CALL) == "1"


def test_an_edit_during_the_compile_is_not_taken_for_compiled(checkout, tmp_path):
    kernel, lists = checkout.source / KERNEL, checkout.source / "CMakeLists.txt"
    backdated(tmp_path / "edited", returning(2))
    save = f'mv "{tmp_path}/edited" "{kernel}" || true'
    saving = f"add_custom_command(TARGET _C_AVX2 POST_BUILD COMMAND {save})"
    lists.write_text(lists.read_text().replace("return()", f"{saving}\nreturn()"))
    assert f"{kernel} has changed" in checkout.develop(code=5)["error"]["message"]
    assert is_stopped_by(checkout, KERNEL)
    checkout.develop()
    assert checkout.python(CALL) == "2"


def test_the_patches_of_the_settings_file_apply_and_leave_the_checkout_alone(checkout):
    tiny_vllm.write(checkout.source, {"vllm/gone.py": "A = 1\n", "tests/a.txt": "old\n"})
    patch = (
        f"--- a/{KERNEL}\n+++ b/{KERNEL}\n@@ -1,3 +1,3 @@\n"
        ' extern "C" int activation() {\n-  return 1;\n+  return 5;\n }\n'
        "--- a/vllm/gone.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-A = 1\n"
        "--- /dev/null\n+++ b/vllm/added.py\n@@ -0,0 +1 @@\n+print(6)\n"
        "--- a/tests/a.txt\n+++ b/tests/a.txt\n@@ -1 +1 @@\n-old\n+new\n"
    )
    tiny_vllm.write(Path(), {"patches/mine.patch": patch, "vllm-forge.toml": 'patch = ["patches"]'})
    before = tree_sha256(checkout.source)
    checkout.develop()
    assert (checkout.python(CALL), checkout.python("import vllm.added")) == ("5", "6")
    assert "No module named 'vllm.gone'" in checkout.python("import vllm.gone")
    Path("patches/mine.patch").write_text(patch.replace("print(6)", "print(7)"))
    assert checkout.python("import vllm.added") == "7"
    Path("vllm-forge.toml").unlink()
    checkout.develop()
    assert checkout.python(CALL) == "1"
    assert tree_sha256(checkout.source) == before


@pytest.mark.parametrize("name", ["vllm/linked.py", "vllm/probing.py", "vllm/new.py", KERNEL])
def test_an_edit_in_the_mirror_is_reported_and_kept(checkout, name):
    (checkout.source / "vllm/linked.py").write_text("A = 1\n")
    assert checkout.python(CALL) == "1"
    path = checkout.mirror / name
    try:
        if not path.exists():
            path.write_text("\n")
        subprocess.run(["sed", "-i", "1i MINE = 1", path], check=True)
        assert f"ImportError: {path} was written in the mirror" in checkout.python("import vllm")
        (checkout.source / "vllm/other.py").touch()
        assert str(checkout.source / name) in checkout.develop(code=2)["error"]["advice"]
        assert "MINE" in path.read_text()
    finally:
        path.unlink(missing_ok=True)
    assert checkout.python(CALL) == "1"


def test_byte_code_does_not_hide_an_edit_of_the_same_size_and_date(checkout):
    for value in "12":
        backdated(checkout.source / "vllm/linked.py", f"print({value})")
        assert checkout.python("import vllm.linked") == value


def test_a_forks_own_extension_and_new_package_are_served(checkout):
    more = """
Python_add_library(_acme MODULE USE_SABI 3.11 WITH_SOABI acme_src/acme.cpp)
install(TARGETS _acme LIBRARY DESTINATION vllm/own COMPONENT _acme)
extension(spinloop"""
    module = """#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_acme", "%s", -1};
PyMODINIT_FUNC PyInit__acme() { return PyModule_Create(&module); }
"""
    edited = {
        "setup.py": tiny_vllm.SETUP.replace('"fs_io_C",', '"fs_io_C", "own._acme",'),
        "CMakeLists.txt": tiny_vllm.CMAKE.replace("extension(spinloop", more),
        "acme_src/acme.cpp": module % "first",
    }
    tiny_vllm.write(checkout.source, edited)
    assert is_stopped_by(checkout, "setup.py")
    checkout.develop()
    call = "from vllm.own import _acme; print(_acme.__doc__)"
    assert checkout.python(call) == "first"
    backdated(checkout.source / "acme_src/acme.cpp", module % "later")
    assert is_stopped_by(checkout, "acme_src/acme.cpp")
    tiny_vllm.write(checkout.source, {"vllm_acme/__init__.py": "print(8)"})
    assert checkout.develop()["compiled"] == ["acme_src/acme.cpp"]
    assert checkout.python(call) == "later"
    assert checkout.python("import sys; del sys.path[0]; import vllm_acme") == "8"


def test_a_mirror_without_a_record_is_taken_over_and_its_copies_are_kept(checkout):
    for record in checkout.mirror.parent.glob("*.json"):
        record.unlink()
    subprocess.run(["sed", "-i", "1i MINE = 1", checkout.mirror / "vllm/probing.py"], check=True)
    checkout.develop()
    assert checkout.python(CALL) == "1"
    (kept,) = checkout.mirror.parent.glob("set-aside-*/vllm/probing.py")
    assert "MINE" in kept.read_text()


def test_the_commands_for_clangd_name_the_files_of_the_checkout(checkout):
    commands = json.loads(Path(checkout.develop()["compile_commands"]).read_bytes())
    (own,) = (each for each in commands if each["file"] == str(checkout.source / KERNEL))
    assert "-mavx2" in own["arguments"]
    assert not [word for word in own["arguments"] if "pch" in word]


def test_asan_catches_a_write_out_of_bounds_and_names_its_line(checkout):
    (checkout.source / KERNEL).write_text(
        'extern "C" int activation() {\n  volatile char* few = new char[3];\n'
        "  few[3] = 1;\n  return 1;\n}\n"
    )
    said = checkout.python(CALL, **checkout.develop("--build-type", "asan")["variables"])
    assert "heap-buffer-overflow" in said
    assert f"{checkout.source / KERNEL}:3" in said
    assert checkout.develop()["variables"] == {}
    assert checkout.python(CALL) == "1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "needs the folder"),
        (("--source", "fork.tar.gz"), "needs the folder"),
        (("--source", "fork", "--prefix", "mine"), "did not make it"),
        (("--source", "fork", "--prefix", "a b"), "has a space"),
        (("--source", "fork", "--prefix", "fork/vllm/env"), "among vLLM's own files"),
        (("--source", "mine"), "is not the source of vllm"),
    ],
)
def test_a_wrong_place_is_refused_and_nothing_is_written(forge, words, message):
    tiny_vllm.fork(Path("fork"))
    tiny_vllm.write(Path("mine"), {"notes.txt": "mine"})
    done = forge("develop", *words)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert {path.name for path in Path().iterdir()} <= {"fork", "mine", "cache"}


def test_the_users_packages_stay_and_no_file_is_shared(checkout):
    site = next(checkout.prefix.glob("lib/*/site-packages"))
    assert not [each for each in site.rglob("*.py") if each.lstat().st_nlink > 1]
    (checkout.source / "setup.py").write_text(tiny_vllm.SETUP + "# for a new environment")
    ours = next(site.glob("torch-*.dist-info"))
    theirs = ours.rename(site / "torch-9.dist-info")
    try:
        checkout.develop()
        assert (theirs.is_dir(), ours.exists()) == (True, False)
        (checkout.source / "setup.py").write_text(
            tiny_vllm.SETUP.replace('"torch=', '"torch<5", "torch=')
        )
        assert "vllm needs torch<5" in checkout.develop(code=2)["error"]["message"]
    finally:
        theirs.rename(ours)
