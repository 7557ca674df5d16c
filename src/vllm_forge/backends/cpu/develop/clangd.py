"""Turn CMake's commands for GCC and the mirror into commands for clangd and the checkout."""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import Any

from vllm_forge.backends.cpu.compile.steps import ATTENTION
from vllm_forge.envs.toolchain import Toolchain

_KEPT = re.compile(r"-(?:[DUI]|std=|fopenmp|m(?!amx-fp8)).*")
"""The options that change what the code means. The others may be unknown to clang."""


def _system_options(gcc: Toolchain) -> list[str]:
    """GCC's own folder comes last: it has omp.h, but also intrinsics that only GCC can read."""
    own = gcc.prefix / "lib/gcc" / gcc.triplet / gcc.gcc / "include"
    folders = (own / "c++", own / "c++" / gcc.triplet, own / "c++/backward")
    return [
        f"--target={gcc.arch}-linux-gnu",
        f"--sysroot={gcc.prefix / gcc.triplet / 'sysroot'}",
        "-nostdinc++",
        "-D__malloc__(...)=__malloc__",  # omp.h gives it an argument, as only GCC allows
        *(f"-isystem{folder}" for folder in folders),
        f"-idirafter{own}",
    ]


def adapt(given: Path, mirror: Path, checkout: Path, gcc: Toolchain) -> list[dict[str, Any]]:
    """One command for each file. A file that we patch is read from the checkout without that."""
    found: dict[str, dict[str, Any]] = {}
    for item in json.loads(given.read_bytes()):
        words = shlex.split(item["command"].replace(" -isystem ", " -isystem"))
        options = [w for w in words if _KEPT.fullmatch(w) or w.startswith("-isystem")]
        is_wrapper = item["file"].endswith(f"/{ATTENTION}")
        source = mirror / ATTENTION if is_wrapper else Path(item["file"])
        if source.is_relative_to(mirror):
            file = str(checkout / source.relative_to(mirror))
            options = [word.replace(str(mirror), str(checkout)) for word in options]
            options.append(f"-idirafter{mirror / 'csrc/cpu'}")  # for the generated header
            arguments = ["clang++", *options, *_system_options(gcc), "-c", file]
            found[file] = {"directory": item["directory"], "file": file, "arguments": arguments}
    return list(found.values())
