"""A fork's wheel holds what its setup.py builds and ships, and nothing more."""

import ctypes
import zipfile
from pathlib import Path

import pytest
from support import tiny_vllm
from support.wheels import library

from vllm_forge.errors import BuildError, CheckError, RequestError
from vllm_forge.wheels.wheel import open_wheel

pytestmark = pytest.mark.toolchain

MINE = 'extensions.append(Extension("vllm.ops.deep._mine", []))'
TARGET = """
Python_add_library(_mine MODULE USE_SABI 3.11 WITH_SOABI csrc/mine.cpp)
install(TARGETS _mine LIBRARY DESTINATION vllm/ops/deep COMPONENT _mine)
"""
ANSWER = 'extern "C" int answer() { return 42; }\n'


def fork(setup="", cmake="", files=(), arguments=""):
    changed = {
        "setup.py": tiny_vllm.SETUP.replace("\nsetup(\n", f"\n{setup}\nsetup({arguments}\n"),
        "CMakeLists.txt": tiny_vllm.CMAKE.replace("function(ext", f"{cmake}\nfunction(ext"),
        "csrc/mine.cpp": ANSWER,
    }
    return tiny_vllm.write(Path("fork").absolute(), tiny_vllm.FILES | changed | dict(files))


def wheel_of(build, source, **options):
    folder, _ = build(source=str(source), **options)
    return open_wheel(next(folder.glob("*.whl")))


def test_a_forks_extension_is_built_with_its_own_options_and_libraries(build, toolchain, tmp_path):
    code = "#include <torch/all.h>\nint prebuilt();\n"
    code += 'extern "C" int answer() { return prebuilt() + MORE * WHOLE_TORCH; }\n'
    cmake = """
target_compile_definitions(_mine PRIVATE MORE=${MORE})
target_link_libraries(_mine PRIVATE $<COMPILE_ONLY:torch> ${PREBUILT})
set_target_properties(_mine PROPERTIES INSTALL_RPATH "$ORIGIN/../../libs")
"""
    setup = (
        f'{MINE}\ndefines += ["-DMORE=2", "-DPREBUILT=" + os.path.abspath("vllm/libs/libp.so.1")]'
    )
    source = fork(setup, TARGET + cmake, {"csrc/mine.cpp": code, "vllm/libs/libp.so.1": ""})
    made = library(toolchain, tmp_path, "int prebuilt() { return 40; }", "-Wl,-soname,libp.so.1")
    (source / "vllm/libs/libp.so.1").write_bytes(made.read_bytes())
    with zipfile.ZipFile(wheel_of(build, source).path) as wheel:
        wheel.extractall("installed")
    assert ctypes.CDLL("installed/vllm/ops/deep/_mine.abi3.so").answer() == 42
    assert Path("installed/vllm/spinloop.abi3.so").exists()


def test_setup_py_sees_the_target_and_not_this_machine(build):
    setup = f"""
import platform
flags = set(torch.cpu.get_capabilities())
if platform.machine() == "x86_64" and "avx2" in flags and "sse" not in flags:
    {MINE}
"""
    assert "vllm/ops/deep/_mine.abi3.so" in wheel_of(build, fork(setup, TARGET)).files


@pytest.mark.parametrize(
    ("setup", "cmake", "error", "said"),
    [
        (
            'extensions += [Extension("vllm.plain", ["csrc/mine.cpp"])]',
            "",
            RequestError,
            "vllm.plain",
        ),
        (MINE, "", BuildError, "the target _mine"),
        (MINE, TARGET.replace("ops/deep", "ops"), CheckError, "lacks vllm/ops/deep/_mine"),
        (
            MINE,
            TARGET + "target_compile_options(_mine PRIVATE -march=native)",
            BuildError,
            "mine.cpp is compiled with -march=native",
        ),
    ],
    ids=["not CMake's", "no target", "elsewhere", "native"],
)
def test_an_extension_is_never_dropped(build, setup, cmake, error, said):
    with pytest.raises(error, match=said):
        build(source=str(fork(setup, cmake)))
    assert not Path("dist").exists()


def test_the_wheel_holds_the_files_that_setup_py_ships(build):
    files = {
        "vllm_extra/__init__.py": "",
        "vllm/prompts/chat.jinja": "",
        "vllm/private.txt": "",
        "MANIFEST.in": "exclude vllm/private.txt\n",
        "tools/hello": "#!/usr/bin/python3\n",
    }
    setup = 'open("vllm/made.py", "w").write("MADE = 1")'
    wheel = wheel_of(build, fork(setup, files=files, arguments='scripts=["tools/hello"],'))
    assert {"vllm_extra/__init__.py", "vllm/prompts/chat.jinja"} <= wheel.files
    assert "vllm/private.txt" not in wheel.files
    assert wheel.text("vllm/made.py") == "MADE = 1"
    assert wheel.text(f"vllm-{wheel.version}.data/scripts/hello") == "#!python\n"


def test_what_only_lies_in_an_unpacked_release_stays_out_of_the_wheel(build):
    files = {"PKG-INFO": "Version: 0.35.0\n", "vllm/listed.jinja": ""}
    files["vllm.egg-info/SOURCES.txt"] = "\n".join([*tiny_vllm.FILES, *files])
    left = {"vllm/.env", "vllm/nohup.out", "vllm/probing.py.orig", "vllm/notes.txt"}
    source = fork(files=files | dict.fromkeys([*left, "vllm/new.py", "vllm/new.json"], ""))
    added = "--- /dev/null\n+++ b/vllm/patched.jinja\n@@ -0,0 +1 @@\n+text\n"
    Path("my.patch").write_text(added)
    held = wheel_of(build, source, patch=["my.patch"]).files
    assert {"vllm/listed.jinja", "vllm/new.py", "vllm/new.json", "vllm/patched.jinja"} <= held
    assert not left & held


def with_package_data(pattern, files):
    source = fork(files={".gitignore": "*.so\n*.csv\n"} | files)
    setup = source / "setup.py"
    setup.write_text(setup.read_text().replace('"*.json"', f'"{pattern}"'))
    return source


def test_a_library_in_package_data_is_shipped_and_audited(build, toolchain, tmp_path):
    source = with_package_data("libfast.so", {"vllm/libstray.so": ""})
    shipped = source / "vllm/libfast.so"
    shipped.write_bytes(library(toolchain, tmp_path, ANSWER).read_bytes())
    assert {"vllm/libfast.so", "vllm/libstray.so"} & wheel_of(build, source).files == {
        "vllm/libfast.so"
    }
    shipped.write_bytes(library(toolchain, tmp_path, ANSWER, "-Wl,-rpath=/opt/mine").read_bytes())
    with pytest.raises(CheckError, match=r"libfast\.so looks for libraries in"):
        build(source=str(source))


def test_ignored_package_data_gets_advice_that_works(build):
    source = with_package_data("*.csv", {"vllm/table.csv": "1"})
    with pytest.raises(RequestError, match=r"setup\.py ships vllm/table\.csv") as raised:
        build(source=str(source))
    with (source / ".gitignore").open("a") as rules:
        rules.write(raised.value.advice.split("`")[1])
    assert wheel_of(build, source).text("vllm/table.csv") == "1"
