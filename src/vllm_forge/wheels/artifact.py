"""What a task is pointed at: a result folder, or a lone wheel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename

from vllm_forge.envs import uv
from vllm_forge.errors import CheckError, RequestError
from vllm_forge.matrix.schema import Target
from vllm_forge.store.digest import file_sha256
from vllm_forge.wheels import manifest
from vllm_forge.wheels.wheel import Wheel, open_wheel


@dataclass(frozen=True)
class Artifact:
    path: Path
    wheels: list[Wheel]
    record: manifest.Manifest | None
    """Of a result folder; None for a lone wheel."""

    @property
    def private_wheels(self) -> list[Path]:
        return [
            self.path / file.file for file in (self.record.private_wheels if self.record else ())
        ]

    @property
    def stored_lock(self) -> str:
        assert self.record is not None
        return (self.path / self.record.lock.file).read_text(encoding="utf-8")

    @property
    def lock(self) -> str:
        """What to install beside the wheels. An earlier vllm-forge could lock a second vLLM."""
        return uv.without(self.stored_lock, [wheel.name for wheel in self.wheels])

    def disagreements(self, target: Target) -> Iterator[str]:
        """Where a result's manifest is not true of its wheels, or of `target`."""
        record, vllm = self.record, self.wheels[0]
        assert record is not None
        if record.target != target.name:
            yield f"the manifest says that it is for {record.target}, not {target.name}"
        if record.arch not in target.arches:
            yield f"the manifest says {record.arch}, which {target.name} is not for"
        if (record.version, record.vllm) != (str(vllm.version), vllm.version.public):
            yield (
                f"the manifest says {record.version} of vLLM {record.vllm}, "
                f"but the wheel is {vllm.version}"
            )
        if next(iter(parse_wheel_filename(vllm.path.name)[2]), None) != record.build_number:
            yield f"the manifest's build number is not that of {vllm.path.name}"
        for wheel in self.wheels:
            if not any(each.endswith(("any", record.arch)) for each in wheel.platforms):
                yield f"the manifest says {record.arch}, but {wheel.path.name} is not for that"


def open_result(text: str) -> tuple[Artifact, manifest.Manifest]:
    """One that can be installed."""
    artifact = open_artifact(text)
    if artifact.record is None:
        raise RequestError(f"{text} is a lone wheel, with no lock.", "Name its result folder.")
    if artifact.record.unresolved:
        raise RequestError(
            f"The lock of {text} lacks {', '.join(artifact.record.unresolved)}.",
            "Build it again with an index that has that. `audit` names the setting.",
        )
    return artifact, artifact.record


def open_artifact(text: str) -> Artifact:
    path = Path(text).expanduser().absolute()
    if not path.exists():
        raise RequestError(f"{text} does not exist.", "Name a result folder or a wheel.")
    record = manifest.read(path) if path.is_dir() else None
    for file in (*record.wheels, *record.private_wheels, record.lock) if record else ():
        if not (path / file.file).is_file() or file_sha256(path / file.file) != file.sha256:
            raise CheckError(
                f"{path / file.file} is missing, or is not the file that the manifest describes.",
                "Copy or build the result again.",
            )
    paths = [path / wheel.file for wheel in record.wheels] if record else [path]
    return Artifact(path, [open_wheel(wheel) for wheel in paths], record)
