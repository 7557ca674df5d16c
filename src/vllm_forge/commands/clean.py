"""`clean`: trim the cache."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from vllm_forge.context import Context
from vllm_forge.store import trim

_DEFAULT_SECONDS = 30 * 24 * 3600


def _describe(item: trim.Item) -> dict[str, Any]:
    used = datetime.fromtimestamp(item.last_used, timezone.utc).isoformat(timespec="seconds")
    return {"kind": item.kind, "path": str(item.place), "last_used": used}


def clean(ctx: Context, dry_run: bool) -> dict[str, Any]:
    age, size = ctx.settings.older_than, ctx.settings.max_size
    if age is None and size is None:
        age = _DEFAULT_SECONDS
    done = trim.trim(ctx.store.root, age, size, really=not dry_run)
    if size is not None and done.size > size:
        ctx.reporter.warn("the cache is still above --max-size, since running tasks use the rest")
    return {
        "cache": str(ctx.store.root),
        "dry_run": dry_run,
        "removed": [_describe(item) | {"bytes": freed} for item, freed in done.removed],
        "in_use": [_describe(item) for item in done.in_use],
        "freed_bytes": sum(freed for _, freed in done.removed),
        "size_bytes": done.size,
    }
