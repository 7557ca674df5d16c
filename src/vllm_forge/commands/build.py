"""`plan`, `env` and `build`: the pipeline looked at, run up to the compile, and run whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_forge.context import Context
from vllm_forge.matrix import catalog, request
from vllm_forge.matrix.schema import Archive
from vllm_forge.process import redact

if TYPE_CHECKING:
    from vllm_forge.work import Work


def _settle(ctx: Context) -> Work:
    checked = request.from_settings(ctx.settings, ctx.host)
    # Imported only now, so that a wrong request is refused without the wait.
    from vllm_forge.work import settle

    return settle(ctx, checked)


def _archives(ctx: Context, work: Work) -> Iterator[tuple[str, tuple[Archive, ...]]]:
    from vllm_forge.envs import emulator

    target, arch = work.plan.target, ctx.host.arch
    yield "source", (work.plan.release.source,)
    yield "toolchain", catalog.conda_lock(target.toolchains[arch]).packages
    if work.python.provider == "conda":
        yield "python", catalog.python_lock(work.python.minor, arch).packages
    if arch != target.arch:
        yield "python", catalog.python_lock(work.python.minor, target.arch).packages
    if arch != target.arch and work.scope.runs("kernels"):
        yield from (("emulator", lock.packages) for lock in emulator.locks(ctx, target))


def plan(ctx: Context) -> dict[str, Any]:
    work = _settle(ctx)
    from vllm_forge.smoke.levels import LEVELS
    from vllm_forge.sources.deps import is_at_hand
    from vllm_forge.store.download import is_downloaded
    from vllm_forge.work import check_host

    check_host(ctx, work.plan.target)
    planned, found = work.plan, work.python.found
    jobs = work.backend.jobs(ctx)
    return {
        "target": planned.target.name,
        "vllm": planned.release.version,
        "version": planned.version,
        "variants": [variant.name for variant in planned.variants],
        "onednn": planned.onednn,
        "deps": [
            {
                "name": dep.name,
                "source": str(dep.path or f"{dep.pin.git}@{dep.pin.commit}"),
                "cached": is_at_hand(ctx, dep),
            }
            for dep in work.deps
        ],
        "left_out": planned.left_out,
        "wheels": work.backend.wheel_names(planned),
        "path": str(work.folder),
        "python": {
            "version": found.version if found else planned.python,
            "env": work.python.provider,
            "executable": found and str(found.executable),
        },
        "torch": {"version": planned.release.torch, "index": redact(ctx.settings.torch_index)},
        "patches": [patch.name for patch in work.patches],
        "jobs": jobs,
        "smoke": [level for level in LEVELS if work.scope.runs(level)],
        "not_run": work.scope.blocked,
        "downloads": [
            {
                "part": part,
                "file": item.file,
                "size": item.size,
                "sha256": item.sha256,
                "cached": is_downloaded(ctx.store, item.file, item.sha256),
            }
            for part, items in _archives(ctx, work)
            for item in items
        ],
        "auto": ctx.choices,
    }


def env(ctx: Context) -> dict[str, Any]:
    work = _settle(ctx)
    from vllm_forge import pipeline

    ready = pipeline.prepare(ctx, work)
    return {
        "target": work.plan.target.name,
        "python": {
            "version": ready.python.version,
            "env": work.python.provider,
            "executable": str(ready.python.executable),
        },
        "compiler": str(ready.build.toolchain.tool("g++")),
        "torch": {"version": ready.build.torch.version, "flavour": ready.build.torch.flavour},
        "smoke_environment": ready.bench and str(ready.bench.dependencies.root),
        "auto": ctx.choices,
        "timings": ctx.timings,
    }


def build(ctx: Context) -> dict[str, Any]:
    work = _settle(ctx)
    from vllm_forge import pipeline
    from vllm_forge.wheels.result import check_destination

    check_destination(work.folder)
    folder, manifest = pipeline.build(ctx, work)
    return manifest.model_dump(mode="json") | {"path": str(folder)}
