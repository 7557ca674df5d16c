"""Which plugin release a request means, when it does not name one."""

from __future__ import annotations

from dataclasses import replace

from packaging.version import Version

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.releases import published, stacks
from vllm_forge.backends.ascend.releases.stacks import Known
from vllm_forge.backends.ascend.request import AscendRequest, match
from vllm_forge.backends.ascend.schema import Ascend
from vllm_forge.context import Context
from vllm_forge.errors import RequestError


def _first_available(ctx: Context, fitting: list[Known]) -> Known | None:
    """Upstream's table also has releases that an index may lack."""
    return next((e for e in fitting if e.listed or published.has_source(ctx, e.plugin)), None)


def _for_vllm(ctx: Context, request: AscendRequest, vllm: Version) -> Ascend | Version:
    if listed := next((s for s in schema.stacks() if Version(s.stack.vllm) == vllm), None):
        return listed
    if request.patches_plugin:  # they may move a listed plugin to another vLLM
        return stacks.nearest(vllm.base_version)
    if found := _first_available(ctx, [e for e in stacks.known() if Version(e.vllm) == vllm]):
        ctx.chose("plugin", found.plugin, f"it is for vLLM {vllm}")
        return Version(found.plugin)
    raise RequestError(f"No listed Ascend stack is for vLLM {vllm}.", stacks.other_stack(vllm))


def _for_cann(ctx: Context, request: AscendRequest, cann: str | None) -> Ascend | Version:
    if not cann:
        return stacks.default()
    if found := _first_available(ctx, stacks.fitting(cann, request.target)):
        kind = "release candidate" if Version(found.plugin).is_prerelease else "stable release"
        ctx.chose("plugin", found.plugin, f"the newest {kind} for CANN {cann}")
        return found.listed or Version(found.plugin)
    if request.cann:
        raise RequestError(
            f"No stack that can be had here is for CANN {cann}.",
            stacks.advice_for_cann(cann, request.target),
        )
    return stacks.default()  # the checks before a compile say what is wrong with this CANN


def pick(ctx: Context, request: AscendRequest, on_host: Cann | None = None) -> AscendRequest:
    """`on_host` counts only for a result of this host's architecture."""
    if (chosen := request.plugin) is None:
        found = on_host.version if on_host and request.arch == ctx.host.arch else None
        chosen = (
            _for_vllm(ctx, request, request.vllm)
            if request.vllm
            else _for_cann(ctx, request, request.cann or found)
        )
    if isinstance(chosen, Ascend) and not request.patches_plugin:
        match(request, chosen.stack)
    return replace(request, plugin=chosen)
