"""Hashes of files, folders and stage inputs."""

import hashlib
import json
from pathlib import Path


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def value_sha256(value: object) -> str:
    """The hash of anything that JSON can hold. Paths count as their text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def tree_hashes(folder: Path) -> dict[str, str]:
    """Each file's hash by its relative name, without Python's byte code."""
    return {
        path.relative_to(folder).as_posix(): file_sha256(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.parent.name != "__pycache__"
    }


def tree_sha256(folder: Path) -> str:
    return value_sha256(tree_hashes(folder))
