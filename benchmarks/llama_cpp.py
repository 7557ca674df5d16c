"""Build llama.cpp for the instructions of a variant, from the source in llama-cpp-python."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from uv import find_uv_bin

from vllm_forge.backends.cpu.schema import Variant

VERSION = "0.3.38"
_OPTIONS = (
    "GGML_NATIVE=OFF",
    *(f"GGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "F16C", "FMA")),
    "LLAVA_BUILD=OFF",
    "LLAMA_BUILD_COMMON=OFF",
)
_BY_FLAG = {"avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI", "avx512_bf16": "AVX512_BF16"}


def provide(folder: Path, variant: Variant) -> Path:
    """The Python of an environment that has it. The build uses this machine's own compiler."""
    python, uv = folder / "bin/python", find_uv_bin()
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", folder], check=True)
    wanted = [f"llama-cpp-python=={VERSION}", "gguf", "ml-dtypes", "safetensors"]
    install = [uv, "pip", "install", "--quiet", f"--python={python}", *wanted]
    # uv's cache would not tell a build with other options from ours.
    own = ["--no-binary=llama-cpp-python", f"--cache-dir={folder / 'cache'}"]
    more = [f"GGML_{name}=ON" for flag, name in _BY_FLAG.items() if flag in variant.cpu_flags]
    env = os.environ | {"CMAKE_ARGS": " ".join(f"-D{option}" for option in (*_OPTIONS, *more))}
    subprocess.run([*install, *own], env=env, check=True)
    return python
