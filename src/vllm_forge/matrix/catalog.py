"""Read build_matrix/."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TypeVar

import tomli
from packaging.version import Version
from pydantic import BaseModel, ValidationError

from vllm_forge import data
from vllm_forge.errors import RequestError, first_problem
from vllm_forge.matrix.schema import CondaLock, Defaults, Release, Target

Model = TypeVar("Model", bound=BaseModel)


def read(path: Path, model: type[Model], **extra: str) -> Model:
    try:
        return model.model_validate(tomli.loads(path.read_text(encoding="utf-8-sig")) | extra)
    except (OSError, ValueError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise RequestError(f"Cannot read {path}: {problem}.", "Correct the file.") from error


@cache
def defaults() -> Defaults:
    return read(data.MATRIX / "matrix.toml", Defaults)


@cache
def targets() -> dict[str, Target]:
    files = sorted((data.MATRIX / "targets").glob("*.toml"))
    return {path.stem: read(path, Target, name=path.stem) for path in files}


@cache
def _releases() -> list[Release]:
    found = [read(path, Release) for path in (data.MATRIX / "releases").glob("*.toml")]
    return sorted(found, key=lambda release: Version(release.version))


def releases(target: Target) -> list[Release]:
    """The releases listed for `target`, the oldest first."""
    return [release for release in _releases() if target.name in release.targets]


def conda_lock(name: str) -> CondaLock:
    return read(data.LOCKS / f"{name}.toml", CondaLock)


def python_lock(version: str, arch: str) -> CondaLock:
    return conda_lock(f"python-{version}-{arch}")


def build_tools_lock() -> Path:
    return data.LOCKS / "build-tools.txt"


def runtime_lock(release: str, arch: str) -> Path:
    """The runtime dependencies that `release` was tested with; a build prefers these."""
    return data.LOCKS / f"runtime-{release}-{arch}.txt"
