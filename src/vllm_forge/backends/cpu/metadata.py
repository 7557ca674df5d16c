"""A CPU wheel's metadata and lock, which need neither the toolchain nor torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_forge.backends import common, upstream
from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.compile import project
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.context import Context
from vllm_forge.envs import extras, runtime
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.envs.python import Python
from vllm_forge.matrix import catalog
from vllm_forge.sources.tree import Source


@dataclass(frozen=True)
class Metadata:
    table: dict[str, Any]
    files: dict[str, Path]
    """Those that setup.py ships, by their names in the wheel."""
    lock: str
    own: OwnWheel
    links: dict[str, tuple[str, ...]]
    extras: extras.Extras
    extensions: tuple[upstream.Extension, ...]
    """What setup.py builds beside the kernels, which the plan chooses."""
    defines: dict[str, str]
    """The CMake variables that a fork's setup.py sets."""


def make(ctx: Context, plan: CpuPlan, source: Source, python: Python) -> Metadata:
    tools = common.build_tools(ctx, python)
    cpu = plan.platform.arch, project.cpu_flags(plan)
    described = upstream.describe(ctx, source, plan.release.version, "cpu", tools, *cpu)
    table = upstream.project_table(described.distribution, plan.version, recipe.load().requirements)
    release, platform = plan.release, plan.platform
    tested = (
        None if release.borrowed else catalog.tested_lock("runtime", release.version, platform.arch)
    )
    own = OwnWheel.of(described.metadata)
    lock = runtime.lock(ctx, table["dependencies"], python, platform, release, tested, own)
    links = upstream.links(described.distribution, recipe.load().requirements)
    offered = extras.offered(described.metadata, links, python.minor, platform.arch)
    kernels = {f"vllm.{variant.module}" for variant in plan.target.all_variants}
    others = tuple(each for each in described.extensions if each.name not in kernels)
    return Metadata(table, described.files, lock, own, links, offered, others, described.defines)
