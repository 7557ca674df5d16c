"""Upstream's own recipe, `setup.py bdist_wheel`, with only the help that it needs to start."""

from __future__ import annotations

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import simulation
from benchmarks.meter import measure
from vllm_forge import process
from vllm_forge.backends import common
from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.job import CpuJob
from vllm_forge.context import Context
from vllm_forge.envs import python, toolchain, uv
from vllm_forge.sources import archive

_SHELL_TOOLS = ("cat", "git", "sh", "uname")
"""All that its PATH has of the host's, so that it finds neither ccache nor cargo."""


def _environment(ctx: Context, job: CpuJob, folder: Path) -> uv.Venv:
    """vLLM's dependencies and the build tools, in the versions that our own build has."""
    interpreter = python.provide(ctx, job.plan.interpreter)
    lock = job.environment(job.patch(job.fetch())).lock
    venv = uv.create(ctx, interpreter, folder)
    uv.install_lock(ctx, venv.python, lock, "vLLM's dependencies")
    tools = common.build_tools(ctx, interpreter)
    (venv.site_packages / "tools.pth").write_text(f"{tools.site_packages}\n", encoding="utf-8")
    (venv.bin / "cmake").symlink_to(tools.bin / "cmake")  # ninja is one of vLLM's dependencies
    for name in _SHELL_TOOLS:
        if found := shutil.which(name):
            (venv.bin / name).symlink_to(found)
    return venv


def build(
    ctx: Context, job: CpuJob, folder: Path, onednn: Path | None, jobs: int
) -> dict[str, Any]:
    """Leaves its wheel in `folder`. Without `onednn`, upstream clones oneDNN while it is timed."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    venv, source = _environment(ctx, job, folder / "venv"), folder / "source"
    archive.unpack(job.fetch()["vllm"].path, source)
    gcc = toolchain.prepare(ctx, job.plan.platform)
    # libnuma alone: the toolchain's oneDNN must not stand in for the one that upstream builds.
    (folder / "numa").mkdir()
    for file in (*gcc.libraries.glob("include/numa*.h"), *gcc.libraries.glob("lib/libnuma.so*")):
        shutil.copy(file, folder / "numa")
    defines = {
        "Torch_DIR": recipe.FOLDER / "cmake/torch",
        "FORGE_TORCH_ROOT": venv.site_packages / "torch",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
    }
    env = process.environment(network=onednn is None) | {
        "PATH": str(venv.bin),
        "CC": str(gcc.tool("gcc")),
        "CXX": str(gcc.tool("g++")),
        "CPATH": str(folder / "numa"),
        "LDFLAGS": f"-L{folder / 'numa'}",
        "CMAKE_ARGS": " ".join(f"-D{name}={value}" for name, value in defines.items()),
        "FETCHCONTENT_SOURCE_DIR_ONEDNN": str(onednn or ""),
        "MAX_JOBS": str(jobs),
        "VLLM_TARGET_DEVICE": "cpu",
    }
    argv: process.Argv = [venv.python, "setup.py", "bdist_wheel", "--dist-dir", folder]
    reading = measure(argv, folder / "log", env, source)
    steps = simulation.read(venv.bin / "ninja", next(source.glob("build/temp*")))
    for large in (source, venv.root):
        shutil.rmtree(large)
    return asdict(reading) | {"steps": steps}
