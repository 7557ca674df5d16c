"""What the pipeline asks of a backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from vllm_forge.sources.tree import Source
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.manifest import Manifest
from vllm_forge.wheels.wheel import Wheel

Sources = Mapping[str, Source]


class Build(Protocol):
    """A job in its environment. Nothing is downloaded or installed from here on."""

    lock: str
    libraries: Mapping[str, Callable[[], object]]
    """What compiles each library that has a stage of its own before the wheels."""
    environment_summary: str
    compile_summary: str

    def environments(self) -> dict[str, Any]:
        """What `env` prints."""

    def compile(self) -> list[Path]: ...

    def package(self, compiled: Sequence[Path]) -> list[Path]: ...

    def audit(self, wheels: Sequence[Wheel]) -> list[Check]: ...

    def smoke(self, wheels: Sequence[Wheel]) -> list[Check]: ...

    def manifest(self, wheels: Sequence[Wheel], checks: Sequence[Check]) -> Manifest: ...


class Job(Protocol):
    """One request, with everything settled that names or shapes its result."""

    folder: Path
    required: Sequence[str]
    patch_count: int

    def preview(self) -> dict[str, Any]:
        """What `plan` prints."""

    def preflight(self) -> None:
        """Stop now for what would otherwise stop the build late."""

    def fetch(self) -> Sources: ...

    def patch(self, fetched: Sources) -> Sources: ...

    def environment(self, sources: Sources) -> Build: ...
