"""A CPU wheel's metadata and lock, which need neither the toolchain nor torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm_forge.backends import common, upstream
from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.context import Context
from vllm_forge.envs import extras, runtime
from vllm_forge.envs.python import Python
from vllm_forge.matrix import catalog
from vllm_forge.sources.tree import Source


@dataclass(frozen=True)
class Metadata:
    table: dict[str, Any]
    files: frozenset[str]
    """Those that upstream would ship."""
    lock: str
    links: dict[str, tuple[str, ...]]
    extras: extras.Extras


def make(ctx: Context, plan: CpuPlan, source: Source, python: Python) -> Metadata:
    tools = common.build_tools(ctx, python)
    described = upstream.describe(ctx, source, plan.release.version, "cpu", tools)
    table = upstream.project_table(described.distribution, plan.version, recipe.load().requirements)
    release, platform = plan.release, plan.platform
    tested = (
        None if release.borrowed else catalog.tested_lock("runtime", release.version, platform.arch)
    )
    lock = runtime.lock(ctx, table["dependencies"], python, platform, release, tested)
    links = upstream.links(described.distribution, recipe.load().requirements)
    offered = extras.offered(described.metadata, links, python.minor, platform.arch)
    return Metadata(table, described.files, lock, links, offered)
