"""What `audit` and `smoke` are pointed at: a result folder, or a lone wheel."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_forge.context import Context
from vllm_forge.errors import CheckError, ForgeError, RequestError
from vllm_forge.smoke import verdicts
from vllm_forge.store.digest import file_sha256
from vllm_forge.wheels import manifest, result
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.wheel import Wheel, open_wheel


@dataclass(frozen=True)
class Subject:
    path: Path
    wheels: list[Wheel]
    record: manifest.Manifest | None
    """Of a result folder; None for a lone wheel."""

    @property
    def is_ascend(self) -> bool:
        return self.wheels[-1].name == "vllm-ascend"

    @property
    def lock(self) -> str:
        assert self.record is not None
        return (self.path / self.record.lock.file).read_text(encoding="utf-8")

    def remember(self, ctx: Context, done: list[Check]) -> list[Check]:
        """Add a run to a result, and return all that it has passed or failed anywhere."""
        if self.record and os.access(self.path, os.W_OK):
            return list(result.add_checks(ctx.store, self.path, done).checks)
        if self.record:
            ctx.reporter.warn(f"{self.path} is read-only, so these checks are not recorded in it")
        return done

    def report(self, done: list[Check], required: list[str]) -> dict[str, Any]:
        about = {"path": str(self.path), "wheel": self.wheels[0].path.name}
        try:
            verdicts.judge(done, required)
        except ForgeError as error:
            error.report |= about
            raise
        return about | {"checks": [check.model_dump() for check in done]}


def open_result(text: str) -> tuple[Subject, manifest.Manifest]:
    """One that can be installed."""
    subject = open_subject(text)
    if subject.record is None:
        raise RequestError(f"{text} is a lone wheel, with no lock.", "Name its result folder.")
    if subject.record.unresolved:
        raise RequestError(
            f"The lock of {text} lacks {', '.join(subject.record.unresolved)}.",
            "Build it again with VLLM_FORGE_ASCEND_INDEX set to an index that has that.",
        )
    return subject, subject.record


def open_subject(text: str) -> Subject:
    path = Path(text).expanduser().absolute()
    if not path.exists():
        raise RequestError(f"{text} does not exist.", "Name a result folder or a wheel.")
    record = manifest.read(path) if path.is_dir() else None
    for file in (*record.wheels, record.lock) if record else ():
        if not (path / file.file).is_file() or file_sha256(path / file.file) != file.sha256:
            raise CheckError(
                f"{path / file.file} is missing, or is not the file that the manifest describes.",
                "Copy or build the result again.",
            )
    paths = [path / wheel.file for wheel in record.wheels] if record else [path]
    return Subject(path, [open_wheel(wheel) for wheel in paths], record)
