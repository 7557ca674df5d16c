"""A prefix shares no file with anything else, and whoever can read it can run it."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from vllm_forge.context import Context
from vllm_forge.envs import records, uv
from vllm_forge.installing.installation import OURS


def _installed_files(prefix: Path) -> Iterator[Path]:
    for site in prefix.glob("lib/python3*/site-packages"):
        for info in records.installed(site).values():
            yield from records.files_of(info)
    for part in ("python", "toolchain"):
        for folder, _, names in os.walk(prefix / OURS / part):
            yield from (Path(folder, name) for name in names)


def unshare(prefix: Path) -> None:
    """Replace hard links with copies. An edit through a link would change other environments."""
    top = prefix.resolve()
    is_inside = cache(lambda folder: folder.resolve().is_relative_to(top))
    for path in _installed_files(prefix):
        found = path.lstat() if os.path.lexists(path) else None
        if found and stat.S_ISREG(found.st_mode) and found.st_nlink > 1 and is_inside(path.parent):
            draft = path.with_name(f".{path.name}.draft")
            draft.unlink(missing_ok=True)
            shutil.copy2(path, draft)  # with its date, which its bytecode names
            draft.replace(path)


def _closed(path: Path) -> set[Path]:
    """The folders on the way to it that other users cannot enter."""
    return {folder for folder in path.resolve().parents if not folder.stat().st_mode & stat.S_IXOTH}


def warn_of_hidden_python(ctx: Context, venv: uv.Venv) -> None:
    if (closed := _closed(venv.python)) and not _closed(venv.root / "pyvenv.cfg"):
        ctx.reporter.warn(
            f"a service account cannot run this prefix: its Python is in {min(closed)}, which "
            "other users cannot enter. Install into a new --prefix with --env conda, which puts "
            "Python into the prefix."
        )
