"""`matrix`, `newer` and `lock`: what CI has to build, and listing a new release."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from packaging.version import InvalidVersion, Version

from vllm_forge import backends
from vllm_forge.context import Context
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog, jobs
from vllm_forge.matrix.schema import Release
from vllm_forge.network import indexes
from vllm_forge.sources import listing


def _jobs(vllm: Version | None, build_number: int | None) -> Iterator[dict[str, Any]]:
    """Of the targets that list `vllm`; without it, each target's default release.

    An option that does not apply is empty, which as a variable counts as unset.
    """
    listed = jobs.load()
    for row in listed.jobs:
        backend, own = backends.for_target(row.target), row.model_extra or {}
        wanted = vllm or Version(backend.default_release(row.target))
        if fitting := [v for v in backend.releases(row.target) if wanted == Version(v)]:
            yield {
                "name": f"{row.target}-{own.get('isa') or row.arch}",
                **dict.fromkeys(listed.options, ""),
                **row.model_dump(),
                "vllm": fitting[-1],
                "build_number": str(build_number or ""),
                "runner": listed.runners[row.arch],
                **backend.release_job(row.target, own),
            }


def matrix(ctx: Context) -> dict[str, Any]:
    settings = ctx.settings
    vllm, number = settings.vllm, settings.build_number
    if settings.release:
        if vllm or number:
            raise RequestError(
                "--release already gives the vLLM release and the build number.",
                "Leave out --vllm and --build-number.",
            )
        vllm, number = jobs.parse_tag(settings.release)
    try:
        found = list(_jobs(Version(vllm) if vllm else None, number))
    except InvalidVersion:
        found = []
    if not found:
        raise RequestError(f"No target lists vLLM {vllm}.", "See `targets`, or add it with `lock`.")
    for name in ("target", "arch", "isa"):
        if pattern := getattr(settings, name):
            choices = ", ".join(dict.fromkeys(filter(None, (job[name] for job in found))))
            if not (found := [job for job in found if fnmatchcase(job[name], pattern)]):
                raise RequestError(
                    f"No job has the {name} {pattern!r}.", f"Choose from: {choices}."
                )
    return {"include": found}


def newer(ctx: Context) -> dict[str, Any]:
    """The newest final release that has a source archive, if we do not list it yet."""
    listed = Version(catalog.releases(Release)[-1].version)
    released = listing.final_releases(ctx, indexes.main_index(ctx.settings), "vllm")
    newest = max((version for version in released if version > listed), default=None)
    plugins = {k: v for backend in backends.every() for k, v in backend.newer_plugins(ctx).items()}
    return {"listed": str(listed), "vllm": newest and str(newest), "plugins": plugins}


def lock(ctx: Context) -> dict[str, Any]:
    if not (ctx.settings.vllm or ctx.settings.plugin):
        raise RequestError("No release was given.", "Pass --vllm or --plugin with its number.")
    return next(filter(None, (each.list_release(ctx) for each in reversed(backends.every()))))
