"""`index`: add every result under a folder to a static package index."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_forge.commands.check import audit_checks
from vllm_forge.context import Context
from vllm_forge.errors import CheckError, RequestError
from vllm_forge.publishing import index_contents, pages
from vllm_forge.redaction import public_address
from vllm_forge.store import locks
from vllm_forge.wheels import checks, manifest
from vllm_forge.wheels.artifact import open_artifact


def _manifests(top: Path, out: Path) -> Iterator[Path]:
    """Also behind links. Each folder counts once, and hidden ones and the index do not."""
    visited = {out}
    for folder, inner, names in os.walk(top, followlinks=True):
        is_new = (real := Path(folder).resolve()) not in visited and not real.is_relative_to(out)
        visited.add(real)
        inner[:] = sorted(name for name in inner if is_new and not name.startswith("."))
        if is_new and manifest.FILE_NAME in names:
            yield Path(folder, manifest.FILE_NAME)


def _has_run(record: manifest.Manifest) -> bool:
    running = (check for check in record.checks if check.name.startswith(("generate", "serve")))
    return any(check.status == "passed" for check in running)


def _results(top: Path, out: Path) -> Iterator[index_contents.Entry]:
    for path in _manifests(top, out):
        if not (any(path.parent.glob("*.whl")) or path.with_name("junit.xml").exists()):
            continue
        artifact = open_artifact(str(path.parent))
        record = artifact.record
        assert record is not None
        if bad := checks.failed(record.checks) or checks.failed(audit_checks(artifact)):
            raise CheckError(
                f"{path.parent} fails a check.\n{bad[0].name}: {bad[0].reason}",
                "Correct that, or move the result away.",
            )
        yield index_contents.Entry(record, path.parent)


def index(ctx: Context, path: str) -> dict[str, Any]:
    if "out" not in ctx.settings.model_fields_set:
        raise RequestError("No folder was given for the index.", "Pass --out.")
    top, out = Path(path).expanduser().resolve(), ctx.settings.out.resolve()
    if top.is_relative_to(out) or (out.exists() and not out.is_dir()):
        raise RequestError(f"{out} cannot hold the index of {top}.", "Choose another --out.")
    entries = list(_results(top, out))
    if not entries and not (
        top.is_dir() and index_contents.withdrawn(out, index_contents.read_ledger(out))
    ):
        raise RequestError(
            f"There is no result under {path}.", "Name the folder that `build` wrote."
        )
    out.mkdir(parents=True, exist_ok=True)
    with locks.temporary(out / ".indexing.lock", lambda: ctx.store.say_waiting(out)):
        ledger = index_contents.read_ledger(out)
        base_url = ctx.settings.base_url or ledger.base_url
        ledger.base_url = base_url and public_address(base_url)
        before = set(ledger.wheels)
        pages.refuse_others(out, [*index_contents.held(out), *entries])
        added, held = index_contents.add(out, ledger, entries), list(index_contents.held(out))
        written = pages.write_all(out, held, ledger.base_url)
        pages.remove_unlisted(out, ledger)
    for entry in entries:
        if entry not in added:
            ctx.reporter.note(f"{entry.folder} is left out, because its wheel was withdrawn")
    tested = {name for entry in held if _has_run(entry.record) for name in entry.wheels}
    for name in sorted({name for entry in added for name in entry.wheels} - tested):
        ctx.reporter.warn(f"{name} is published, but it has never generated a token; run `smoke`")
    return {
        "path": str(out),
        "indexes": [f"{subindex}/simple" for subindex in written],
        "added": sorted(ledger.wheels.keys() - before),
    }
