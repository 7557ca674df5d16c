"""What a build needs of its host and of its tools, whatever the target."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_forge import data, process
from vllm_forge.context import Context
from vllm_forge.envs import ccache, emulator, uv
from vllm_forge.envs.conda import OLDEST_HOST_GLIBC
from vllm_forge.envs.python import Choice, Python
from vllm_forge.errors import HostError, OutOfMemory
from vllm_forge.host import resources
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Archive, Platform
from vllm_forge.smoke.levels import LEVELS, Scope
from vllm_forge.sources.deps import Dep, is_at_hand
from vllm_forge.sources.tree import Patch
from vllm_forge.store.download import is_downloaded

Downloads = Iterable[tuple[str, tuple[Archive, ...]]]


def check_host(ctx: Context, target: str, arches: Collection[str]) -> None:
    host = ctx.host
    if host.arch not in arches or Version(host.glibc or "0") < Version(OLDEST_HOST_GLIBC):
        raise HostError(
            f"{target} builds on {' or '.join(arches)} Linux "
            f"with glibc {OLDEST_HOST_GLIBC} or later; "
            f"this is {host.arch} with {f'glibc {host.glibc}' if host.glibc else 'no glibc'}.",
            "Use such a machine or container.",
        )


def warn_of_disk(ctx: Context, wanted_gib: int) -> None:
    """`wanted_gib` is what the build adds to an empty cache."""
    free = resources.free_disk(ctx.store.root) / resources.GIB
    if not (ctx.store.root / "uv").exists() and free < wanted_gib:
        ctx.reporter.warn(
            f"{ctx.store.root} has {free:.0f} GiB free, and a first build can take "
            f"{wanted_gib}; VLLM_FORGE_CACHE moves it"
        )


def jobs(ctx: Context, memory_mib: int) -> int:
    """`memory_mib` is what one compiler may take."""
    if ctx.settings.jobs:
        return ctx.settings.jobs
    cores, free = resources.cores(), resources.free_memory()
    count = max(1, min(cores, free // (memory_mib * resources.MIB)))
    ctx.chose("jobs", count, f"{cores} cores, {free / resources.GIB:.0f} GiB free")
    return count


def within_memory(ctx: Context, count: int, attempt: Callable[[int], object]) -> None:
    """Run a compile that resumes, with half as many jobs each time that memory runs out."""
    while True:
        try:
            attempt(count)
            return
        except OutOfMemory:
            if count == 1:
                raise
            ctx.reporter.warn(f"{count} compilers ran out of memory; going on with {count // 2}")
            ctx.log.mark_recovered()
            count //= 2
            ctx.choices["jobs"] = str(count)


def build_tools(ctx: Context, python: Python) -> uv.Venv:
    lock = catalog.build_tools_lock().read_text(encoding="utf-8")
    return uv.locked_venv(ctx, python, lock, "cmake, ninja and the build backend")


def tool_versions(python: Python) -> dict[str, str]:
    pins = uv.pins(catalog.build_tools_lock().read_text(encoding="utf-8"))
    return {"python": python.version} | {name: pin.version for name, pin in pins.items()}


def build_wheel(tools: uv.Venv, out: object) -> process.Argv:
    """The command that builds the scikit-build-core project in its working folder."""
    code = "import sys, scikit_build_core.build as backend; backend.build_wheel(sys.argv[1])"
    return [tools.python, "-c", code, str(out)]


def describe_python(choice: Choice, python: Python | None) -> dict[str, Any]:
    return {
        "version": python.version if python else choice.minor,
        "env": choice.provider,
        "executable": python and str(python.executable),
    }


def ccache_downloads(ctx: Context) -> Downloads:
    locked = ccache.store_address(ctx) and ccache.lock(ctx.host.arch)
    return [("ccache", locked.packages)] if locked else []


def python_downloads(
    ctx: Context, choice: Choice, target: Platform, scope: Scope, *, headers: bool
) -> Iterator[tuple[str, tuple[Archive, ...]]]:
    """`headers` says whether a cross compile needs the other architecture's Python anyway."""
    if choice.provider == "conda":
        yield "python", catalog.python_lock(choice.minor, ctx.host.arch).packages
    if ctx.host.arch != target.arch and (headers or scope.runs("kernels")):
        yield "python", catalog.python_lock(choice.minor, target.arch).packages
    if ctx.host.arch != target.arch and scope.runs("kernels"):
        yield from (("emulator", lock.packages) for lock in emulator.locks(ctx, target))


def preview(
    ctx: Context,
    choice: Choice,
    patches: Iterable[Patch],
    deps: Iterable[Dep],
    scope: Scope,
    downloads: Downloads,
) -> dict[str, Any]:
    """The keys of `plan` that every back end fills alike."""
    return {
        "deps": [
            {"name": dep.name, "source": str(dep.path or dep.pin), "cached": is_at_hand(ctx, dep)}
            for dep in deps
        ],
        "python": describe_python(choice, choice.found),
        "patches": [patch.name for patch in patches],
        "smoke": [level for level in LEVELS if scope.runs(level)],
        "not_run": scope.blocked,
        "downloads": [
            {"part": part, **item.model_dump(include={"file", "size", "sha256"})}
            | {"cached": is_downloaded(ctx.store, item.file, item.sha256)}
            for part, items in downloads
            for item in items
        ],
    }


def matrix_to_write(ctx: Context) -> Path:
    """Where `lock` puts a release's files."""
    elsewhere = "out" in ctx.settings.model_fields_set or not data.IN_CHECKOUT
    return ctx.settings.out / data.MATRIX.name if elsewhere else data.MATRIX
