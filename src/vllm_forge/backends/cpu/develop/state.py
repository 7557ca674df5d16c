"""develop.json: all that is needed to renew the mirror and to compile, without planning again."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from vllm_forge.backends.cpu import plan, schema
from vllm_forge.backends.cpu.develop import hook
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.backends.cpu.request import CpuRequest
from vllm_forge.backends.cpu.schema import CpuRelease
from vllm_forge.matrix.schema import Data
from vllm_forge.store import files
from vllm_forge.wheels.manifest import OneDnn


class State(Data):
    schema_version: Literal[1] = 1
    key: str
    """A hash of all that the environment was made from."""
    toolkit: Path
    """The Python that has vllm-forge."""
    checkout: Path
    target: str
    release: CpuRelease
    variants: tuple[str, ...]
    python: str
    onednn: OneDnn
    is_tuned: bool
    python_headers: Path
    tools: Path
    deps: dict[str, Path]

    @property
    def plan(self) -> CpuPlan:
        target = schema.targets()[self.target]
        request = CpuRequest(
            target=target,
            platform=target.platform,
            release=self.release,
            vllm=None,
            source=str(self.checkout),
            variants=tuple(each for each in target.variants if each.name in self.variants),
            onednn=self.onednn,
            deps={},
            patches=(),
            local_version="develop",
            build_number=None,
        )
        return plan.make(request, self.python, self.onednn, is_tuned=self.is_tuned)

    def save(self, home: Path) -> None:
        files.write(home / hook.STATE, self.model_dump_json(indent=2))


def read(home: Path) -> State | None:
    """None also for one that cannot be read, since `develop` can work all of it out again."""
    try:
        return State.model_validate_json((home / hook.STATE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None
