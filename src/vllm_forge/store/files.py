"""Replace and remove files."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path


def write(path: Path, content: str | bytes | Path) -> None:
    """A reader never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        if isinstance(content, Path):
            shutil.copyfile(content, draft)
        else:
            draft.write_bytes(content if isinstance(content, bytes) else content.encode())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """A file, a folder or a link, but never what a link points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_listed(paths: Iterable[Path], top: Path) -> None:
    """These files, and the folders that this empties. Nothing outside `top` goes."""
    top, folders = top.resolve(), set()
    resolve = cache(Path.resolve)
    for path in paths:
        folder = resolve(path.parent)
        if folder.is_relative_to(top) and (path.is_file() or path.is_symlink()):
            path.unlink()
            if folder not in folders:
                folders |= {folder, *folder.parents}
    for folder in sorted(folders - {top, *top.parents}, reverse=True):
        with suppress(OSError):
            folder.rmdir()
