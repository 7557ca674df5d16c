"""A source archive shaped like vLLM's, and a torch wheel for it, that build in seconds."""

import tarfile

from support.wheels import library, make_wheel

CMAKE = """
cmake_minimum_required(VERSION 3.26)
project(vllm_extensions LANGUAGES CXX)
set(Python_EXECUTABLE ${VLLM_PYTHON_EXECUTABLE})
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Torch REQUIRED)
include(FetchContent)
FetchContent_Declare(oneDNN SOURCE_DIR ${FETCHCONTENT_SOURCE_DIR_ONEDNN})
FetchContent_MakeAvailable(oneDNN)
file(WRITE "${CMAKE_SOURCE_DIR}/csrc/cpu/cpu_attn_dispatch_generated.h" "// generated")

function(extension name)
  Python_add_library(${name} MODULE USE_SABI 3.11 WITH_SOABI ${ARGN})
  install(TARGETS ${name} LIBRARY DESTINATION vllm COMPONENT ${name})
endfunction()
extension(spinloop csrc/helper.cpp)
extension(fs_io_C csrc/helper.cpp)
foreach(name _C _C_AVX512 _C_AVX2)
  extension(${name} csrc/cpu/activation.cpp csrc/cpu/cpu_attn.cpp)
  target_link_libraries(${name} PRIVATE torch numa)
endforeach()
target_compile_options(_C_AVX2 PRIVATE -mavx2)
"""
SETUP = """
import torch
from setuptools import setup
from setuptools_scm import get_version

assert torch.version.cuda is None
setup(
    name="vllm",
    version=get_version() + "+cpu",
    packages=["vllm"],
    package_data={"vllm": ["*.json"]},
    install_requires=["torch==2.14.0+cpu", "triton @ https://example.invalid/triton.whl"],
    extras_require={"bench": ["pandas; python_version > '3'"], "video": []},
    entry_points={"console_scripts": ["vllm = vllm:main"]},
)
"""
ATTENTION = """
#include <numa.h>
#include <torch/all.h>
#include "cpu_attn_dispatch_generated.h"
extern "C" int attention() { return numa_available() + from_torch(); }
"""
FILES = {
    "CMakeLists.txt": CMAKE,
    "setup.py": SETUP,
    "LICENSE": "A licence.\n",
    ".gitignore": "_version.py\n",
    "csrc/helper.cpp": '#include <Python.h>\nextern "C" PyObject* no() { Py_RETURN_FALSE; }\n',
    "csrc/cpu/activation.cpp": 'extern "C" int activation() {\n  return 1;\n}\n',
    "csrc/cpu/cpu_attn.cpp": ATTENTION,
    "vllm/__init__.py": "",
    "vllm/_version.py": "__version__ = version = '0.35.0'\n",
    "vllm/probing.py": "import torch\n\nAMX = torch.cpu._is_amx_tile_supported()\n",
    "vllm/tuning.json": "{}\n",
}


def source_archive(folder):
    for name, text in FILES.items():
        path = folder / "vllm-0.35.0" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    with tarfile.open(folder / "vllm-0.35.0.tar.gz", "w:gz") as archive:
        archive.add(folder / "vllm-0.35.0", "vllm-0.35.0")
    return folder / "vllm-0.35.0.tar.gz"


def torch_wheel(folder, toolchain):
    headers = ("ATen/Dispatch.h", "ATen/Parallel.h", "torch/library.h", "torch/types.h")
    files = {f"torch/include/{name}": "int from_torch();\n" for name in headers}
    files["torch/include/torch/csrc/api/include/empty.h"] = ""
    files["torch/version.py"] = "cuda = None\n"
    for name in ("libtorch_cpu.so", "libc10.so"):
        built = library(toolchain, folder, "int from_torch() { return 0; }", f"-Wl,-soname,{name}")
        files[f"torch/lib/{name}"] = built.read_bytes()
    return make_wheel(folder, "torch", "2.14.0+cpu", files)
