"""From a request to a plan: the choices that depend on the source and on this host."""

from __future__ import annotations

from dataclasses import replace

from vllm_forge.backends.cpu import plan, release
from vllm_forge.backends.cpu.checks import running
from vllm_forge.backends.cpu.compile import tuning
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.backends.cpu.request import MAIN, CpuRequest
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.errors import RequestError
from vllm_forge.sources import deps, pulls, tree
from vllm_forge.wheels.manifest import OneDnn


def _onednn(ctx: Context, request: CpuRequest) -> tuple[OneDnn, list[deps.Dep]]:
    """Where oneDNN comes from, and the libraries to build for it."""
    if request.onednn in ("prebuilt", "none"):
        return request.onednn, []
    pins = request.release.targets[request.target.name].deps
    wanted = [deps.locate(ctx, name, pin, request.deps.get(name)) for name, pin in pins.items()]
    if request.onednn is None:
        if why := next(filter(None, (deps.obstacle(ctx, dep) for dep in wanted)), None):
            ctx.chose("onednn", "none", why)
            return "none", []
        ctx.chose("onednn", "source", "a long first build; --onednn none skips it")
    return "source", wanted


def _is_tuned(ctx: Context, request: CpuRequest) -> bool:
    mode = request.tuning
    lacking = tuning.tuned(request.variants[0], tuning.table()).lacking(ctx.host.flags)
    why = f"this CPU lacks {', '.join(lacking)}" if lacking and request.is_native else ""
    if plan.says_stock(request.local_version):
        why = f"--local-version says {tuning.STOCK}"
    if why and mode == "on":
        raise RequestError(f"--tuning is on, but {why}.", "Leave out --tuning.")
    if why and mode == "auto":
        ctx.chose("tuning", "off", why)
    return mode != "off" and not why


def decide(ctx: Context, request: CpuRequest) -> CpuPlan:
    """For a listed release, nothing is downloaded or written here."""
    running.check_options(ctx, request.platform)
    if request.commit == MAIN:
        request = release.at_main(ctx, request)
    chosen, origin = release.identify(ctx, request)
    request = replace(request, release=chosen, patches=pulls.before(ctx, origin, request.patches))
    patches = tree.series(request.patches, chosen.targets[request.target.name].patches)
    choice = python.choose(ctx, request.release.pythons)
    own = [patch for patch in patches if patch.origin == "user"]
    onednn, wanted = _onednn(ctx, request)
    changes = [origin.sha256] if origin.snapshot else []
    changes += [patch.sha256 for patch in own] + [dep.sha256 for dep in wanted if dep.sha256]
    is_tuned = _is_tuned(ctx, request)
    planned = plan.make(request, choice.minor, onednn, changes, is_tuned=is_tuned)
    if request.is_native:
        ctx.chose("isa", planned.variants[0].name, "the best that this CPU runs")
    return replace(
        planned,
        origin=origin,
        patches=patches,
        deps=wanted,
        interpreter=choice,
        scope=running.scope(ctx, request.platform, planned.variants),
    )
