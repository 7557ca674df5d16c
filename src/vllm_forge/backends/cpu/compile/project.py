"""The scikit-build-core project that is generated beside upstream's source."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.compile import reuse, tuning
from vllm_forge.backends.cpu.compile.steps import Steps
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.backends.upstream import TREE, Extension
from vllm_forge.envs.toolchain import Toolchain
from vllm_forge.envs.uv import Venv

# What is synced into a build folder.
SOURCE, RECIPE, OPERATORS = "source", "recipe", "operators"
_FLAG_CHECK = "forge_flags"
"""The CMake target that checks the compiler's flags, before anything is compiled."""


def targets(plan: CpuPlan, extensions: Sequence[Extension]) -> list[str]:
    others = (target for each in extensions for target in each.targets)
    return [*(variant.module for variant in plan.variants), *others]


def cpu_flags(plan: CpuPlan) -> tuple[str, ...]:
    """What setup.py and CMake see in place of the build host's CPU."""
    # x86's variants take their flags from upstream's own lists, whichever of them are built.
    cpu = plan.variants[-1] if plan.target.one_variant_a_wheel else plan.target.variants[0]
    return cpu.cpu_flags


@dataclass(frozen=True)
class Places:
    """What the build takes from outside its folder."""

    source: Path
    toolchain: Toolchain
    torch: Path
    tools: Venv
    python_headers: Path | None
    """None for those of the tools' own Python."""
    deps: Mapping[str, Path]
    extensions: Sequence[Extension] = ()
    defines: Mapping[str, str] = field(default_factory=dict)
    """These two are as in `Metadata`."""


def cmake_defines(plan: CpuPlan, folder: Path, places: Places, steps: Steps) -> dict[str, str]:
    settings, cmake, toolchain = recipe.load(), folder / RECIPE / "cmake", places.toolchain
    kernels = {
        variant.module: [
            [*variant.flags_for(plan.release.version), *tuning.compiler_flags(variant)],
            variant.optional_flags,
        ]
        for variant in plan.variants
    }
    defines = {
        **{name: text.replace(TREE, str(folder / SOURCE)) for name, text in places.defines.items()},
        **toolchain.cmake_defines,
        "CMAKE_CXX_FLAGS_RELEASE": " ".join(settings.cxx_flags),
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_PROJECT_INCLUDE": cmake / "hooks.cmake",
        "CMAKE_SKIP_RPATH": "ON",
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        "FETCHCONTENT_SOURCE_DIR_ONEDNN": cmake / "onednn",
        "Torch_DIR": cmake / "torch",
        "VLLM_PYTHON_EXECUTABLE": places.tools.python,
        "VLLM_TARGET_DEVICE": "cpu",
        "FORGE_RECIPE": folder / RECIPE,
        "FORGE_TOOLCHAIN": toolchain.prefix,
        "FORGE_LIBRARIES": toolchain.libraries,
        "FORGE_LACKS": ";".join(plan.target.lacks),
        "FORGE_ONEDNN": plan.onednn,
        **{f"FORGE_{name.upper()}_ROOT": root for name, root in places.deps.items()},
        "FORGE_CPU_FLAGS": " ".join(cpu_flags(plan)),
        "FORGE_PAGE_SIZE": plan.platform.page_size,
        "FORGE_TORCH_ROOT": places.torch,
        "FORGE_KERNELS": ";".join(kernels),
        "FORGE_EXTENSIONS": ";".join(name for each in places.extensions for name in each.targets),
        "FORGE_KERNEL_FLAGS": json.dumps(kernels),
        "FORGE_ADD_SOURCES": ";".join(plan.steering.add_sources),
        "FORGE_ADD_DEFINES": ";".join(plan.steering.add_defines),
        "FORGE_PRECOMPILED": ";".join(steps.precompiled),
        "FORGE_STEPS": ";".join(map(",".join, steps.files)),
        **{
            f"FORGE_ATTENTION_PARTS_{each.module}": each.attention_parts * steps.splits_attention
            for each in plan.variants
        },
        **tuning.cmake_defines(plan.variants),
    }
    if places.python_headers:
        defines["Python_INCLUDE_DIR"] = places.python_headers
    return {name: str(value) for name, value in defines.items()}


def pyproject(
    plan: CpuPlan,
    table: dict[str, Any],
    folder: Path,
    places: Places,
    steps: Steps,
    configure_only: bool,
) -> dict[str, Any]:
    built = targets(plan, places.extensions)
    installed = [*targets(plan, ()), *(n for each in places.extensions for n in each.components)]
    if configure_only:
        built = installed = [_FLAG_CHECK]
    # Not for `develop`, where the first call of another operator would compile every file again.
    operators = {"FORGE_OPERATORS": str(folder / OPERATORS)}
    return {
        "build-system": {
            "requires": ["scikit-build-core"],
            "build-backend": "scikit_build_core.build",
        },
        "project": table,
        "tool": {
            "scikit-build": {
                "build-dir": reuse.BUILD,
                "cmake": {
                    "source-dir": SOURCE,
                    "build-type": "Release",
                    "define": cmake_defines(plan, folder, places, steps) | operators,
                },
                "build": {"targets": built},
                "install": {
                    "components": [*installed, "tcmalloc"],
                    "strip": True,
                },
                "wheel": {
                    "packages": [],
                    "py-api": recipe.load().python_tag,
                    "build-tag": str(plan.build_number or ""),
                    "reproducible": True,
                },
            }
        },
    }
