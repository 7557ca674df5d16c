"""One build as a whole: all that is settled before its first download, and its manifest."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from vllm_forge.backends.cpu.backend import CpuBackend
from vllm_forge.backends.protocol import Backend, Build, Built
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.envs.conda import OLDEST_HOST_GLIBC
from vllm_forge.errors import HostError
from vllm_forge.host import resources
from vllm_forge.matrix import plan
from vllm_forge.matrix.plan import Plan
from vllm_forge.matrix.request import Request
from vllm_forge.matrix.schema import OneDnn, Target
from vllm_forge.smoke import bench, levels
from vllm_forge.sources import deps, tree
from vllm_forge.sources.patches import Patch
from vllm_forge.store.digest import file_sha256
from vllm_forge.wheels import manifest, result
from vllm_forge.wheels.checks import Check

_COLD_DISK_GIB = {False: 7, True: 12}
"""What a build adds to an empty cache, by whether it installs vLLM's dependencies too."""


@dataclass(frozen=True)
class Work:
    plan: Plan
    patches: list[Patch]
    deps: list[deps.Dep]
    """In the order of building."""
    python: python.Choice
    backend: Backend
    scope: levels.Scope
    required: list[str]
    folder: Path


def _onednn(ctx: Context, request: Request) -> tuple[OneDnn, list[deps.Dep]]:
    """Where oneDNN comes from, and the libraries to build for it."""
    if request.onednn in ("prebuilt", "none"):
        return request.onednn, []
    pins = request.release.targets[request.target.name].deps
    wanted = [deps.settle(name, pin, request.deps.get(name)) for name, pin in pins.items()]
    if request.onednn is None:
        if why := next(filter(None, (deps.obstacle(ctx, dep) for dep in wanted)), None):
            ctx.chose("onednn", "none", why)
            return "none", []
        ctx.chose("onednn", "source", "a long first build; --onednn none skips it")
    return "source", wanted


def settle(ctx: Context, request: Request) -> Work:
    """Nothing is downloaded or written here."""
    settings, target = ctx.settings, request.target
    bench.check_options(ctx, target)
    patches = tree.series(request)
    choice = python.choose(ctx, request.release.pythons)
    own = [patch for patch in patches if patch.origin == "user"]
    edited = [path for patch in own for path in patch.paths]
    onednn, wanted = _onednn(ctx, request)
    changes = [patch.sha256 for patch in own] + [dep.sha256 for dep in wanted if dep.sha256]
    planned = plan.make(request, choice.minor, onednn, changes, edited)
    if settings.isa == "native":
        ctx.chose("isa", planned.variants[0].name, "the best that this CPU runs")
    return Work(
        plan=planned,
        patches=patches,
        deps=wanted,
        python=choice,
        backend=CpuBackend(target),
        scope=levels.scope(ctx, target, planned.variants),
        required=levels.required(ctx, target, planned.variants),
        folder=settings.out / target.name / planned.folder,
    )


def check_host(ctx: Context, target: Target) -> None:
    host = ctx.host
    too_old = Version(host.glibc or "0") < Version(OLDEST_HOST_GLIBC)
    if host.arch not in target.toolchains or too_old:
        raise HostError(
            f"{target.name} builds on {' or '.join(target.toolchains)} Linux "
            f"with glibc {OLDEST_HOST_GLIBC} or later; "
            f"this is {host.arch} with {f'glibc {host.glibc}' if host.glibc else 'no glibc'}.",
            "Use such a machine or container.",
        )


def preflight(ctx: Context, work: Work) -> None:
    """Stop now for what would otherwise stop the build late."""
    check_host(ctx, work.plan.target)
    levels.refuse_if_out_of_reach(work.scope, work.required)
    free, wanted = resources.free_disk(ctx.store.root), _COLD_DISK_GIB[work.scope.runs("kernels")]
    if not (ctx.store.root / "torch").exists() and free < wanted * resources.GIB:
        ctx.reporter.warn(
            f"{ctx.store.root} has {free / resources.GIB:.0f} GiB free, and a first build can take "
            f"{wanted}; VLLM_FORGE_CACHE moves it"
        )


def describe(
    ctx: Context, work: Work, build: Build, built: Built, checks: Sequence[Check]
) -> manifest.Manifest:
    planned, source = work.plan, work.plan.release.source
    return manifest.Manifest(
        forge_version=version("vllm-forge"),
        target=planned.target.name,
        arch=planned.target.arch,
        vllm=planned.release.version,
        version=planned.version,
        build_number=planned.build_number,
        wheels=(manifest.File(file=built.wheel.name, sha256=file_sha256(built.wheel)),),
        lock=manifest.File(
            file=result.LOCK_NAME, sha256=hashlib.sha256(build.lock.encode()).hexdigest()
        ),
        variants=built.variants,
        onednn=planned.onednn,
        deps=tuple(
            manifest.DepBuilt(
                name=dep.name, commit=None if dep.path else dep.pin.commit, sha256=dep.sha256
            )
            for dep in work.deps
        ),
        left_out=planned.left_out,
        requires=manifest.Requires(
            cpu_flags=planned.variants[0].cpu_flags,
            glibc=planned.target.glibc,
            lock_glibc=planned.target.lock_glibc,
            python=planned.python,
            cxx_compiler=True,
        ),
        inputs={"source": manifest.File(file=source.file, sha256=source.sha256), **build.inputs},
        toolchain=dict(build.tool_versions),
        torch=manifest.TorchUsed(version=build.torch.version, flavour=build.torch.flavour),
        patches=tuple(
            manifest.PatchApplied(name=patch.name, origin=patch.origin, sha256=patch.sha256)
            for patch in work.patches
        ),
        auto=dict(ctx.choices),
        timings=dict(ctx.timings),
        checks=tuple(checks),
    )
