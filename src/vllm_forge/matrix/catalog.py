"""Read build_matrix/."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import tomli
from packaging.version import Version
from pydantic import BaseModel, ValidationError

from vllm_forge import data
from vllm_forge.errors import RequestError, first_problem
from vllm_forge.matrix.schema import CondaLock, Defaults, Platform, Release, Target

Model = TypeVar("Model", bound=BaseModel)
OwnTarget = TypeVar("OwnTarget", bound=Target)
OwnRelease = TypeVar("OwnRelease", bound=Release)
_bundled_locks: Path | None = None


@cache
def _table(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read {path}: {error}.", "Correct the file.") from error


def _validated(path: Path, model: type[Model], table: dict[str, Any]) -> Model:
    try:
        return model.model_validate(table)
    except ValidationError as error:
        message = f"Cannot read {path}: {first_problem(error)}."
        raise RequestError(message, "Correct the file.") from error


def read(path: Path, model: type[Model], **extra: str) -> Model:
    return _validated(path, model, _table(path) | extra)


def _files(folder: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((data.MATRIX / folder).glob("*.toml"))}


@cache
def defaults() -> Defaults:
    return read(data.MATRIX / "matrix.toml", Defaults)


@cache
def platforms() -> dict[str, Platform]:
    return {arch: read(path, Platform, arch=arch) for arch, path in _files("platforms").items()}


@cache
def backend_names() -> dict[str, str]:
    """By the name of each target."""
    return {name: str(_table(path).get("backend")) for name, path in _files("targets").items()}


def targets(backend: str, model: type[OwnTarget]) -> dict[str, OwnTarget]:
    names = (name for name, owner in backend_names().items() if owner == backend)
    return {name: read(data.MATRIX / f"targets/{name}.toml", model, name=name) for name in names}


def releases(model: type[OwnRelease]) -> list[OwnRelease]:
    """The oldest first. The tables that `model` does not know are those of other back ends."""
    found = []
    for path in _files("releases").values():
        known, table = model.model_fields, _table(path)
        own = {key: v for key, v in table.items() if key in known or not isinstance(v, dict)}
        found.append(_validated(path, model, own))
    return sorted(found, key=lambda release: Version(release.version))


def release(version: str) -> Release | None:
    return next((found for found in releases(Release) if found.version == version), None)


def prefer_locks(folder: Path | None) -> None:
    """A bundle holds the packages of its own toolkit's locks, which may be older than ours."""
    global _bundled_locks
    _bundled_locks = folder


def lock_file(name: str) -> Path:
    if _bundled_locks and (_bundled_locks / name).is_file():
        return _bundled_locks / name
    return data.LOCKS / name


def conda_lock(name: str) -> CondaLock:
    return read(lock_file(f"{name}.toml"), CondaLock)


def python_lock(version: str, arch: str) -> CondaLock:
    return conda_lock(f"python-{version}-{arch}")


def build_tools_lock() -> Path:
    return lock_file("build-tools.txt")


def test_tools_lock() -> Path:
    """What vLLM's own tests need, beyond vLLM's dependencies."""
    return lock_file("test-tools.txt")


def extras_lock() -> Path:
    """The versions that vLLM's extras were tested with. `install` prefers these."""
    return lock_file("extras.txt")


def tested_lock(kind: str, release: str, arch: str) -> Path:
    """The runtime dependencies that a listed release was tested with. A build prefers these."""
    return data.LOCKS / f"{kind}-{release}-{arch}.txt"
