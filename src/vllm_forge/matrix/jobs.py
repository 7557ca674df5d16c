"""The CI jobs of a release, from build_matrix/jobs.toml."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

from vllm_forge import data, settings
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile


class _Row(Data):
    target: str
    arch: str
    isa: str = ""
    onednn: str = ""
    minutes: int


class _Jobs(DataFile):
    runners: dict[str, str]
    ascend_index_of: str
    jobs: tuple[_Row, ...]


@dataclass(frozen=True)
class Job:
    """An option that does not apply is empty, which as a variable counts as unset."""

    name: str
    target: str
    arch: str
    vllm: str
    build_number: str
    runner: str
    minutes: int
    task: Literal["build", "containerfile"]
    required_checks: tuple[str, ...]
    isa: str = ""
    onednn: str = ""
    kernels: str = ""
    ascend_index: str = ""


def parse_tag(tag: str) -> tuple[str, int | None]:
    if not (found := re.fullmatch(r"vllm-(\d[\w.]*)(?:-([1-9]\d{0,8}))?", tag, re.ASCII)):
        raise RequestError(
            f"{tag!r} is not a release's tag.", "Write vllm-0.35.0, or vllm-0.35.0-2 to re-release."
        )
    return found[1], int(found[2]) if found[2] else None


def _releases(target: str) -> list[str]:
    if cpu := catalog.targets().get(target):
        return [release.version for release in catalog.releases(cpu)]
    return [each.stack.vllm for each in catalog.stacks()]


def jobs(vllm: Version | None, build_number: int | None) -> Iterator[Job]:
    """Of the targets that list `vllm`; without it, each target's newest release."""
    listed = catalog.read(data.MATRIX / "jobs.toml", _Jobs)
    for row in listed.jobs:
        if not (fitting := [v for v in _releases(row.target) if vllm in (None, Version(v))]):
            continue
        runner, number = listed.runners[row.arch], str(build_number or "")
        name = f"{row.target}-{row.isa or row.arch}"
        common = (name, row.target, row.arch, fitting[-1], number, runner, row.minutes)
        if cpu := catalog.targets().get(row.target):
            baseline = cpu.variants[0].name if row.isa == "all" else row.isa
            required = tuple(each.format(baseline=baseline) for each in cpu.required_checks)
            yield Job(*common, "build", required, isa=row.isa, onednn=row.onednn)
        else:
            required = catalog.ascend_targets()[row.target].required_checks
            index = settings.mirrors()[listed.ascend_index_of]["ascend_index"]
            yield Job(*common, "containerfile", required, kernels="source", ascend_index=index)
