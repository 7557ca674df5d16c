"""triton-ascend compiles a launcher while vLLM runs. That takes the host's own C++ compiler.

A library from a newer compiler, such as the GCC of our CPU builds, needs a newer libstdc++ than the
one that torch has loaded by then.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from vllm_forge import process
from vllm_forge.backends.ascend import recipe
from vllm_forge.backends.ascend.host import cann
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.context import Context, Failure
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import HostError

_INSTALL = "Install the system's g++ (gcc-c++ on openEuler) or clang."
_LOAD = """
import ctypes, os, sys, torch
for name in ("libc10.so", "libtorch_cpu.so"):
    ctypes.CDLL(os.path.join(torch.__path__[0], "lib", name), os.RTLD_GLOBAL)
assert ctypes.CDLL(sys.argv[1], os.RTLD_LAZY).forge_launch()
"""
"""Linked to torch's libraries, the launcher would take from them what it needs of libstdc++."""


def compiler(first: Path | None = None) -> Path:
    """The one that triton-ascend takes, if `first` is added to PATH."""
    path = process.search_path([first] if first else [])
    if found := shutil.which("clang++", path=path) or shutil.which("g++", path=path):
        return Path(found)
    raise HostError("triton-ascend needs a C++ compiler, and this host has none.", _INSTALL)


def check(ctx: Context, venv: Venv, toolkit: Cann) -> None:
    """Compile the launcher's includes, and load the library after torch, as a server will."""
    site, found = venv.site_packages, compiler(venv.bin)
    env = process.environment(path=[venv.bin], prefixes=("CPLUS_INCLUDE_PATH", "LD_LIBRARY_PATH"))
    env = cann.environment(toolkit, env) | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    folders = [site / "torch/include", site / "torch_npu/include", toolkit.home / "include"]
    folders.append(site / "torch_npu/include/third_party/acl/inc")
    ctx.reporter.note(f"checking that {found} can compile triton-ascend's launcher")
    with ctx.store.scratch() as scratch:
        library = scratch / "launcher.so"
        ctx.run(
            [
                *(found, "-std=c++17", "-shared", "-fPIC", "-w", recipe.FOLDER / "launcher.cpp"),
                *(f"-I{folder}" for folder in folders),
                *("-o", library),
            ],
            Failure(HostError, f"{found} cannot compile triton-ascend's launcher.", _INSTALL),
            env=env,
        )
        advice = (
            "Put the system's compiler first on PATH, or this one's libstdc++ on LD_LIBRARY_PATH."
        )
        failure = Failure(HostError, f"What {found} compiles does not load here.", advice)
        ctx.run([venv.python, "-I", "-c", _LOAD, library], failure, env=env)
