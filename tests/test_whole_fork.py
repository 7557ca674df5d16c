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
    code = 'int prebuilt();\nextern "C" int answer() { return prebuilt() + MORE; }\n'
    cmake = """
target_compile_definitions(_mine PRIVATE MORE=${MORE})
target_link_libraries(_mine PRIVATE ${PREBUILT})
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
