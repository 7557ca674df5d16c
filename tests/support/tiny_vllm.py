"""A source archive shaped like vLLM's, and a torch wheel for it, that build in seconds."""

import tarfile

from unidiff import PatchSet

from support.wheels import library, make_wheel
from vllm_forge import data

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
execute_process(COMMAND cat /proc/cpuinfo OUTPUT_VARIABLE CPUINFO)
set(march armv8.2-a+dotprod+fp16)
foreach(feature bf16 i8mm)
  if(CPUINFO MATCHES ${feature})
    string(APPEND march +${feature})
  endif()
endforeach()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  foreach(name _C _C_AVX512 _C_AVX2)
    extension(${name} csrc/cpu/activation.cpp csrc/cpu/cpu_attn.cpp)
    target_link_libraries(${name} PRIVATE torch numa)
  endforeach()
  set(avx512 -mf16c -mavx512f -mavx512vl -mavx512bw -mavx512dq)
  target_compile_options(_C_AVX2 PRIVATE -mf16c -mavx2)
  target_compile_options(_C_AVX512 PRIVATE ${avx512})
  target_compile_options(_C PRIVATE ${avx512} -mamx-tile -mavx512bf16 -mavx512vnni)
  return()
endif()

execute_process(COMMAND ${CMAKE_COMMAND} -GNinja -Bbuild
  WORKING_DIRECTORY "$ENV{ACL_ROOT_DIR}" COMMAND_ERROR_IS_FATAL ANY)
function(arm_kernels name)
  extension(${name} csrc/cpu/cpu_attn.cpp csrc/cpu/dnnl_kernels.cpp)
  target_link_libraries(${name} PRIVATE torch numa dnnl)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE VLLM_HAS_OPENBLAS)
endfunction()
arm_kernels(_C -march=${march})
"""
SVE = """
if(CPUINFO MATCHES sve)
  arm_kernels(_C_SVE128 -march=${march}+sve -msve-vector-bits=128)
  arm_kernels(_C_SVE256 -march=${march}+sve -msve-vector-bits=256)
endif()
"""
PLATFORM = """
import torch


class CpuPlatform:
    @classmethod
    def check_and_update_config(cls, CpuArchEnum, HAS_TRITON):
        if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:
            raise RuntimeError("vLLM on x86 CPUs requires Triton (triton-cpu).")

    @classmethod
    def uses_standalone_cpu_model_runner(cls, CpuArchEnum, HAS_TRITON):
        return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86

    @classmethod
    def import_kernels(cls):
        cls.found = torch.cpu._is_avx512_supported(), torch.cpu._is_amx_tile_supported()
"""
ROTARY = "class RotaryEmbedding:\n    def forward_cpu(self, positions, query, key): ...\n"
INT8 = """
class Int8Kernel:
    def process_weights_for_onednn(self, layer): ...
    def process_weights_for_sgl(self, layer): ...
"""
SETUP = """
import os
import subprocess

import torch
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools_scm import get_version


class cmake_build_ext(build_ext):
    def build_extensions(self):
        subprocess.check_call(["cmake", ".", "-DCMAKE_BUILD_TYPE=RelWithDebInfo", *defines])
        for extension in self.extensions:
            target = extension.name.rpartition(".")[2]
            subprocess.check_call(["cmake", "--build", ".", f"--target={target}"])
            subprocess.check_call(["cmake", "--install", ".", "--component", target])


defines = []
extensions = [Extension(f"vllm.{name}", []) for name in ("spinloop", "fs_io_C", "_C")]
assert torch.version.cuda is None
setup(
    name="vllm",
    version=get_version() + "+cpu",
    license_expression="MIT",
    packages=find_namespace_packages(include=["vllm*"]),
    include_package_data=True,
    ext_modules=[] if os.environ["VLLM_TARGET_DEVICE"] == "empty" else extensions,
    cmdclass={"build_ext": cmake_build_ext},
    package_data={"vllm": ["*.json"]},
    install_requires=["torch==2.14.0+cpu", "triton @ https://example.invalid/triton.whl"],
    extras_require={"bench": ["pandas; python_version > '3'"], "video": []},
    entry_points={"console_scripts": ["vllm = vllm:main"]},
)
"""
ATTENTION = """
#ifdef VLLM_HAS_OPENBLAS
#error this would load with one build of torch only
#endif
#ifdef VLLM_NUMA_DISABLED
#define numa_available() 0
#else
#include <numa.h>
#endif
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
    "csrc/cpu/dnnl_helper.cpp": "",
    "csrc/cpu/dnnl_kernels.cpp": (
        '#include <oneapi/dnnl/dnnl.hpp>\nextern "C" int product() { return from_onednn(); }\n'
    ),
    "requirements/cpu.txt": "torch==2.14.0+cpu\n",
    "vllm/__init__.py": "",
    "vllm/_version.py": "__version__ = version = '0.35.0'\n",
    "vllm/probing.py": "import torch\n\nAMX = torch.cpu._is_amx_tile_supported()\n",
    "vllm/platforms/cpu.py": PLATFORM,
    "vllm/utils/cpu_triton_utils.py": "def _compute_slot_mapping_kernel_impl(block_size): ...\n",
    "vllm/v1/structured_output/backend_guidance.py": "",
    "vllm/model_executor/layers/rotary_embedding/base.py": ROTARY,
    "vllm/model_executor/layers/fused_moe/router.py": "def select_experts(): ...\n",
    "vllm/model_executor/kernels/linear/int8/cpu.py": INT8,
    "vllm/model_executor/kernels/linear/mixed_precision/cpu.py": (
        "class CPUWNA16LinearKernel:\n    def can_implement(cls, c): ...\n"
    ),
    "vllm/utils/cpu_resource_utils.py": "def get_memory_node_info(): int(parts[3]) * 1024\n",
    "vllm/v1/worker/cpu_worker.py": (
        "class CPUWorker:\n    def __init__(self): torch.ops._C.init_cpu_memory_env([0])\n"
    ),
    "vllm/envs.py": "def compile_factors(): ...\n",
    "vllm/tuning.json": "{}\n",
}
SPLIT_ATTENTION = {
    "csrc/cpu/generate_cpu_attn_dispatch.py": "'#include <cpu/dispatch.h>'",
    "csrc/cpu/dispatch.h": """
#pragma once
#include <cstdint>
#include <type_traits>
namespace at { using ScalarType = int; }
namespace c10 { struct BFloat16 { short bits; }; struct Float8_e5m2; }
#define TORCH_CHECK(...) __builtin_trap()
namespace cpu_attention {
enum class ISA { VEC, VEC16, AMX };
struct AttentionInput { int* answer; };
template <ISA isa, class T, int size> struct Impl {
  using kv_cache_t = T;
  using q_buffer_t = T;
  static constexpr ISA ISAType = isa;
  static constexpr int answer = size * sizeof(T) + int(isa);
};
template <class Kernel> struct AttentionMainLoop {
  void operator()(const AttentionInput* input) { *input->answer = Kernel::answer; }
};
}
#define TYPE(GIVEN, NUMBER, T, ...) if (GIVEN == NUMBER) { using scalar_t = T; __VA_ARGS__(); }
#define VLLM_DISPATCH_FLOATING_TYPES(GIVEN, NAME, ...) TYPE(GIVEN, 0, float, __VA_ARGS__) \\
  TYPE(GIVEN, 1, short, __VA_ARGS__) TYPE(GIVEN, 2, c10::BFloat16, __VA_ARGS__)
#define KERNEL(SIZE, KIND, ...) { \\
  using attn_impl = cpu_attention::Impl<cpu_attention::ISA::KIND, scalar_t, SIZE>; __VA_ARGS__(); }
#define CPU_ATTN_DISPATCH(SIZE, KIND, CACHE, ...) \\
  if (SIZE == 32) KERNEL(32, VEC, __VA_ARGS__) else KERNEL(64, VEC16, __VA_ARGS__)
""",
    "csrc/cpu/cpu_attn.cpp": """
#include "cpu_attn_dispatch_generated.h"
extern "C" int attention(int type, int size, int isa) {
  int answer = 0;
  cpu_attention::AttentionInput input{&answer};
  VLLM_DISPATCH_FLOATING_TYPES(type, "attention", [&] {
    CPU_ATTN_DISPATCH(size, isa, 0, [&] {
      cpu_attention::AttentionMainLoop<attn_impl> loop;
      loop(&input);
    });
  });
  return answer;
}
""",
}
"""Attention in the shape of vLLM's own. CMake has to generate a header that includes dispatch.h."""
_NAMING_ITS_FILE = "{ const char* volatile file = __FILE__; return file ? %s : 0; }\n"
_TYPES = '#include "arm_compute/core/Types.h"\n'
ACL = {
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.13)
project(ArmCompute LANGUAGES C CXX)
file(WRITE "${PROJECT_SOURCE_DIR}/arm_compute_version.embed" "")
include_directories(.)
add_library(arm_compute core/kernel.cpp core/pooling.cpp)
add_library(arm_compute_sve OBJECT sve/kernel.cpp)
add_library(arm_compute_sve2 OBJECT sve2/kernel.c)
set_target_properties(arm_compute arm_compute_sve arm_compute_sve2 PROPERTIES COMPILE_OPTIONS -Wall)
""",
    "arm_compute/core/Types.h": (
        "namespace arm_compute { struct Gemm { int run(); }; struct Pooling { int run(); }; }\n"
        'int sve();\nextern "C" int sve2();\n'
    ),
    "core/kernel.cpp": _TYPES + "int arm_compute::Gemm::run()" + _NAMING_ITS_FILE % "1 + sve()",
    "core/pooling.cpp": _TYPES + "int arm_compute::Pooling::run() { nothing calls this }",
    "sve/kernel.cpp": _TYPES + "#define F sve\nint F()" + _NAMING_ITS_FILE % "10 + sve2()",
    "sve2/kernel.c": "int sve2(void)" + _NAMING_ITS_FILE % 100,
}
ONEDNN = {
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 2.8.12)
project(oneDNN CXX)
file(WRITE "${PROJECT_BINARY_DIR}/include/oneapi/dnnl/dnnl_config.h" "int from_onednn();")
add_library(dnnl ${ONEDNN_LIBRARY_TYPE} src/common/api.cpp src/cpu/matmul.cpp src/cpu/rnn.cpp)
target_include_directories(dnnl PRIVATE "${ACL_INCLUDE_DIR}")
""",
    "include/oneapi/dnnl/dnnl.hpp": '#include "oneapi/dnnl/dnnl_config.h"\n',
    "src/common/api.cpp": "int matmul();\nint from_onednn() { return matmul(); }",
    "src/cpu/matmul.cpp": _TYPES + "int matmul() { return arm_compute::Gemm().run(); }",
    "src/cpu/rnn.cpp": "int rnn() { nothing calls this }",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def fork(folder, version="0.35.0"):
    """A source that takes a listed release's real recipe: it has all that our steps look for."""
    files = FILES | {"PKG-INFO": f"Name: vllm\nVersion: {version}\n"}
    files |= {"csrc/cpu/block_table.cpp": "", "csrc/cpu/input_batch.cpp": ""}
    for path in data.PATCHES.glob("*/*.patch"):
        for file in PatchSet(path.read_text()):
            lines = "".join(line.value for hunk in file for line in hunk.source_lines())
            files[file.path] = files.get(file.path, "") + lines
    return write(folder, files)


def source_archive(folder):
    write(folder / "vllm-0.35.0", FILES)
    with tarfile.open(folder / "vllm-0.35.0.tar.gz", "w:gz") as archive:
        archive.add(folder / "vllm-0.35.0", "vllm-0.35.0")
    return folder / "vllm-0.35.0.tar.gz"


def torch_wheel(folder, toolchain):
    headers = ("ATen/Dispatch.h", "ATen/Parallel.h", "torch/library.h", "torch/types.h")
    files = {f"torch/include/{name}": "int from_torch();\n" for name in headers}
    files["torch/include/ATen/Dispatch.h"] = "inline auto torch_header() { return __FILE__; }\n"
    files["torch/include/torch/csrc/api/include/torch/all.h"] = "#define WHOLE_TORCH 1\n"
    files["torch/include/ATen/Functions.h"] = "#include <ATen/ops/gelu.h>\n"
    files["torch/include/ATen/ops/gelu.h"] = "namespace at {\ninline int gelu() { return 9; }\n}\n"
    files["torch/include/torch/types.h"] += "#include <ATen/Functions.h>\nnamespace at {}\n"
    files["torch/version.py"] = "cuda = None\n"
    for name in ("libtorch_cpu.so", "libc10.so"):
        built = library(toolchain, folder, "int from_torch() { return 0; }", f"-Wl,-soname,{name}")
        files[f"torch/lib/{name}"] = built.read_bytes()
    return make_wheel(
        folder, "torch", "2.14.0+cpu", files, tag=f"py3-none-manylinux_2_28_{toolchain.arch}"
    )
