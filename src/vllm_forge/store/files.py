"""Replace and remove files."""

from __future__ import annotations

import shutil
from pathlib import Path


def write(path: Path, content: str | bytes | Path) -> None:
    """A reader never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    if isinstance(content, Path):
        shutil.copyfile(content, draft)
    else:
        draft.write_bytes(content if isinstance(content, bytes) else content.encode())
    draft.replace(path)


def remove(path: Path) -> None:
    """A file, a folder or a link, but never what a link points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
