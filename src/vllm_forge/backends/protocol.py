"""What the pipeline asks of a backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vllm_forge.context import Context
from vllm_forge.envs.python import Python
from vllm_forge.envs.runtime import Torch
from vllm_forge.envs.toolchain import Toolchain
from vllm_forge.matrix.plan import Plan
from vllm_forge.sources.tree import Additions, Source
from vllm_forge.wheels.manifest import File, VariantBuilt


@dataclass(frozen=True)
class Built:
    wheel: Path
    variants: tuple[VariantBuilt, ...]


class Build(Protocol):
    """One plan in its environment. Nothing is downloaded or installed from here on."""

    lock: str
    toolchain: Toolchain
    torch: Torch
    inputs: Mapping[str, File]
    tool_versions: Mapping[str, str]
    expected_files: frozenset[str]

    def compile_dep(self, name: str, source: Source) -> None: ...

    def compile(self) -> Built: ...

    def package(self, compiled: Built) -> Built: ...


class Backend(Additions, Protocol):
    def wheel_names(self, plan: Plan) -> list[str]: ...

    def jobs(self, ctx: Context) -> int: ...

    def environment(self, ctx: Context, plan: Plan, source: Source, python: Python) -> Build: ...
