"""A CPU wheel's metadata and lock, which need neither the toolchain nor torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm_forge.backends import common, upstream
from vllm_forge.backends.cpu import recipe
from vllm_forge.context import Context
from vllm_forge.envs import runtime
from vllm_forge.envs.python import Python
from vllm_forge.matrix.plan import Plan
from vllm_forge.sources.tree import Source


@dataclass(frozen=True)
class Metadata:
    table: dict[str, Any]
    files: frozenset[str]
    """Those that upstream would ship."""
    lock: str


def make(ctx: Context, plan: Plan, source: Source, python: Python) -> Metadata:
    tools = common.build_tools(ctx, python)
    described = upstream.describe(ctx, source, plan.release.version, "cpu", tools)
    table = upstream.project_table(described.distribution, plan.version, recipe.load().requirements)
    lock = runtime.lock(ctx, table["dependencies"], python, plan.target, plan.release)
    return Metadata(table, described.files, lock)
