"""Decide --kernels: compile the plugin with this host's CANN, or take its published wheel."""

from __future__ import annotations

import re
import shutil

from packaging.version import Version

from vllm_forge import process
from vllm_forge.backends.ascend import recipe
from vllm_forge.backends.ascend.host import hardware, npus, parts
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.releases import published, stacks
from vllm_forge.backends.ascend.releases.plugin import Plugin
from vllm_forge.backends.ascend.request import AscendRequest
from vllm_forge.backends.ascend.schema import Ascend
from vllm_forge.context import Context
from vllm_forge.errors import HostError, RequestError
from vllm_forge.matrix.schema import Archive
from vllm_forge.wheels import policy


def _why_no_compile(ctx: Context, request: AscendRequest, cann: Cann | None) -> str | None:
    if request.arch != ctx.host.arch:
        return f"CANN compiles only for its own host, and this one is {ctx.host.arch}"
    return None if cann else "this host has no CANN"


def _why_no_wheel(ctx: Context, request: AscendRequest) -> str | None:
    if request.changes_plugin:
        return "your own changes to the plugin have to be compiled"
    if not (request.target.has_plain_wheels or ctx.store.bundle or published.huaweis_index(ctx)):
        return (
            f"only Huawei's index has wheels for {request.target.name}, "
            "and it is turned off or does not answer (see VLLM_FORGE_ASCEND_INDEX)"
        )
    return None


def _refuse(ctx: Context, request: AscendRequest, no_compile: str, no_wheel: str | None) -> None:
    """Raise unless the published wheel may stand in."""
    if not no_wheel and ctx.settings.kernels != "source":
        return
    hardware.refuse_unsupported(npus.probe())
    wanted = f"CANN {request.plugin.stack.cann}" if isinstance(request.plugin, Ascend) else "CANN"
    raise HostError(
        f"The plugin cannot be compiled here, because {no_compile}."
        + (f" A published wheel cannot be used either, because {no_wheel}." if no_wheel else ""),
        f"On an {request.arch} host, install {wanted} from hiascend.com: "
        f"`doctor --target {request.target.name}` gives the commands. No NPU is needed, and "
        f"--cann names an unusual folder. Or compile in upstream's CANN image: "
        f"`containerfile --target {request.target.name}`.",
    )


def refuse_early(ctx: Context, request: AscendRequest, cann: Cann | None) -> None:
    """All that can be refused before the plugin's source is fetched."""
    no_compile = _why_no_compile(ctx, request, cann)
    if not no_compile and ctx.settings.kernels != "prebuilt":
        return
    no_wheel = _why_no_wheel(ctx, request) if ctx.settings.kernels != "source" else None
    if ctx.settings.kernels == "prebuilt" and no_wheel:
        raise RequestError(
            f"--kernels prebuilt cannot be used, because {no_wheel}.", "Use --kernels source."
        )
    if no_compile:
        _refuse(ctx, request, no_compile, no_wheel)


def _check_compile(ctx: Context, request: AscendRequest, plugin: Plugin, cann: Cann) -> None:
    stack, target = plugin.stack, request.target
    if not stacks.cann_fits(cann.version, stack.cann):
        raise HostError(
            f"vllm-ascend {stack.plugin} needs CANN {stack.cann}; {cann.home} is {cann.version}.",
            stacks.advice_for_cann(cann.version, target)
            + " Or name another CANN with --cann, or take --kernels prebuilt for other hosts.",
        )
    for fault in parts.faults(cann, target, stack.cann):
        if fault.part == parts.NNAL:  # the plugin does not link to it
            ctx.reporter.warn(f"the result will not run here: {fault.text}")
        else:
            advice = parts.commands([fault.part], cann, target, stack.cann, request.arch)
            raise HostError(f"The plugin cannot be compiled here: {fault.text}.", advice)
    if request.glibc and request.glibc < Version(ctx.host.glibc or "0"):
        raise HostError(
            f"A plugin compiled on this glibc, {ctx.host.glibc}, may not load on {request.glibc}.",
            f"Compile on a host or in an image with glibc {request.glibc}.",
        )
    path = process.search_path()
    if lacking := [name for name in recipe.load().host_tools if not shutil.which(name, path=path)]:
        raise HostError(
            f"The plugin's build needs {', '.join(lacking)} on PATH.", "Install that first."
        )
    if not re.fullmatch(r"[\w@%+=,./-]+", f"{ctx.store.root}{cann.home}"):
        raise HostError(
            "The plugin's build scripts fail if a path has a space or another special character, "
            f"and {ctx.store.root} or {cann.home} has one.",
            "Move the cache with VLLM_FORGE_CACHE.",
        )


def _check_wheel(request: AscendRequest, plugin: Plugin, wheel: Archive) -> None:
    if (glibc := request.glibc) and glibc < Version(needed := policy.glibc(wheel.file)):
        raise RequestError(
            f"{wheel.file} needs glibc {needed}, not {glibc}.",
            stacks.advice(plugin.stack.vllm, lambda other: Version(other.glibc) <= glibc)
            + f" Or use --kernels source on a host with glibc {glibc}.",
        )


def kernels(
    ctx: Context, request: AscendRequest, plugin: Plugin, python: str, cann: Cann | None
) -> Cann | Archive:
    """The CANN to compile with, or the wheel to take."""
    asked, no_compile = ctx.settings.kernels, _why_no_compile(ctx, request, cann)
    if asked != "prebuilt" and cann and not no_compile:
        _check_compile(ctx, request, plugin, cann)
        if asked == "auto":
            ctx.chose("kernels", "source", f"{cann.home} has CANN {cann.version}")
        return cann
    if not (wheel := plugin.wheel_for(ctx, request, python)):
        why = f"{plugin.stack.plugin} has no published {request.target.name} wheel "
        why += f"for Python {python} on {request.arch}"
        if no_compile and asked == "auto":
            _refuse(ctx, request, no_compile, why)
        raise RequestError(
            f"--kernels prebuilt cannot be used, because {why}.", "Use --kernels source."
        )
    _check_wheel(request, plugin, wheel)
    if asked == "auto":
        ctx.chose("kernels", "prebuilt", f"the plugin's published wheel, since {no_compile}")
    return wheel
