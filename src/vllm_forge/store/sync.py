"""Bring a mutable folder in line with a source by content, so that ninja sees only real edits."""

import filecmp
import json
import shutil
from pathlib import Path

from vllm_forge.store.digest import tree_files


def sync(source: Path, target: Path) -> None:
    """Copy what differs, and remove what an earlier sync brought that `source` no longer has.

    Files that the build itself wrote into `target` stay.
    """
    record = target.with_name(target.name + ".synced")
    target.mkdir(parents=True, exist_ok=True)
    try:
        before = set(json.loads(record.read_bytes()))
    except (OSError, ValueError):
        before = set(tree_files(target))
    now = set(tree_files(source))
    for name in before - now:
        (target / name).unlink(missing_ok=True)
    # Recorded before the copies, so that the run after an interruption knows all of them.
    draft = record.with_suffix(".draft")
    draft.write_text(json.dumps(sorted(now)))
    draft.replace(record)
    filecmp.clear_cache()
    for folder in {name.rpartition("/")[0] for name in now}:
        (target / folder).mkdir(parents=True, exist_ok=True)
    for name in now:
        copy = target / name
        if not (copy.is_file() and filecmp.cmp(source / name, copy, shallow=False)):
            shutil.copyfile(source / name, copy)
            copy.chmod(0o755 if (source / name).stat().st_mode & 0o100 else 0o644)
