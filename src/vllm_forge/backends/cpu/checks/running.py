"""The running checks of a CPU wheel: which of them a host can run, and running them in order."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from vllm_forge import process
from vllm_forge.backends.cpu.checks import model_checks, upstream_checks
from vllm_forge.backends.cpu.checks.audit import held_variants
from vllm_forge.backends.cpu.plan import promises_onednn
from vllm_forge.backends.cpu.schema import CpuTarget, Variant
from vllm_forge.context import Context
from vllm_forge.envs import emulator
from vllm_forge.envs.emulator import CPU_VARIABLE
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.host import resources
from vllm_forge.matrix.schema import Platform
from vllm_forge.settings import Level
from vllm_forge.smoke import environment, levels, sandbox
from vllm_forge.smoke.environment import CheckEnvironment
from vllm_forge.smoke.levels import Scope
from vllm_forge.smoke.sandbox import ENGINE, Sandbox
from vllm_forge.wheels import checks
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.wheel import Wheel

if TYPE_CHECKING:
    from vllm_forge.smoke.server import Server

_SCRIPTS = Path(__file__).with_name("scripts")
_LOADER = "vllm/_cpu_variant.py"
_KERNELS = ("load", "activation", "norm", "rotary", "attention", "matrix")
_TUNED = ("exp", "rounding", "experts", "products", "four-bit", "eight-bit", "quantize", "sampling")
"""The additions that have a check of their own."""
_MEMORY: dict[Level, int] = {"kernels": 1, "generate": 2, "serve": 4, "models": 4, "upstream": 4}
"""GiB that each level needs with the tiny model."""
_IN_FORKS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",  # `serve` has proved the compiled path, which takes minutes
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",  # more than one, so that a kernel has to divide its work
    **environment.SHARES_CORES,
    sandbox.RARE_COLLECTION: "",  # their garbage holds large tensors
}
"""For the levels that run several cases at once."""


def _tuned(variant: Variant) -> list[str]:
    return [name for name in variant.tuning if name in _TUNED]


def _kernel_checks(variant: Variant) -> dict[str, str]:
    kernels = (*_KERNELS, *_tuned(variant), *["amx"] * ("amx" in variant.features))
    return {kernel: f"kernels.{variant.name}.{kernel}" for kernel in kernels}


def _names(ctx: Context, level: Level, variants: Sequence[Variant], emulated: bool) -> list[str]:
    if level == "models":
        return [name for variant in variants for name in model_checks.names(variant).values()]
    if level == "upstream":
        return [name for v in variants for name in upstream_checks.groups(ctx, v, emulated)]
    if level == "kernels":
        return [*(n for v in variants for n in _kernel_checks(v).values()), "kernels.selection"]
    return [f"generate.{v.name}" for v in variants] if level == "generate" else list(levels.SERVE)


def required(
    ctx: Context, target: CpuTarget, scope: Scope, variants: Sequence[Variant], onednn: bool
) -> list[str]:
    """Not `amx`, which few CPUs have, nor `matrix` in a wheel that has no products of its own.

    Nor the checks of the tuning: it may yet be left out, and they always run if `load` passes.
    """
    if not ctx.settings.require_smoke:
        return []
    own = _kernel_checks(variants[0])
    needed = [
        name
        for kernel, name in own.items()
        if kernel in _KERNELS and (onednn or kernel != "matrix")
    ]
    patterns = (each.format(baseline=variants[0].name) for each in target.required_checks)
    found = [
        name for each in patterns for name in (needed if fnmatchcase(own["load"], each) else [each])
    ]
    emulated = bool(scope.emulated_cpu)
    if levels.reaches(scope.asked, "models"):
        found += map(
            model_checks.names(variants[0]).__getitem__, model_checks.chosen(ctx, emulated)
        )
    if levels.reaches(scope.asked, "upstream"):
        found += upstream_checks.groups(ctx, variants[0], emulated)
    return found


def _check_cases(ctx: Context) -> None:
    settings, cases = ctx.settings, model_checks.cases()
    needs: list[tuple[str, Level]] = [("--all-tests", "upstream")] if settings.all_tests else []
    if settings.cases and not settings.case_patterns:
        raise RequestError("--cases names no case.", "Name one, such as lfm2, or leave it out.")
    for pattern in settings.case_patterns:
        is_file = pattern.startswith(upstream_checks.FILE_START)
        if not (is_file or any(cases.matching(pattern))):
            raise invalid_choice("case", pattern, cases.cases)
        needs.append((f"--cases {pattern}", "upstream" if is_file else "models"))
    for option, level in needs:
        if not levels.reaches(settings.smoke, level):
            raise RequestError(f"{option} is for the `{level}` checks.", f"Add --smoke {level}.")


def check_options(ctx: Context, platform: Platform) -> None:
    """Refuse a wrong --emulate, --model or --cases before any work."""
    _check_cases(ctx)
    if ctx.settings.emulate:
        emulator.check_cpu(ctx, platform, ctx.settings.emulate)
    environment.check_model(ctx)


def _obstacle(
    ctx: Context, level: Level, platform: Platform, baseline: Variant, emulated: bool
) -> str | None:
    host = ctx.host
    if host.arch != platform.arch and not emulated:
        return f"this host is {host.arch}, not {platform.arch}"
    if host.arch == platform.arch and Version(host.glibc or "0") < Version(platform.lock_glibc):
        return (
            f"the lock needs glibc {platform.lock_glibc} and this host has {host.glibc}; "
            f"--glibc {platform.glibc} makes one for older hosts"
        )
    if (free := resources.free_memory() / resources.GIB) < _MEMORY[level]:
        return f"{level} needs {_MEMORY[level]} GiB of memory; this host has {free:.1f} free"
    if level == "kernels":
        return None
    if not emulated and (lacking := baseline.lacking(host.flags)):
        return f"this CPU lacks {', '.join(lacking)}"
    if not shutil.which("lscpu", path=process.search_path()):
        return "vLLM needs the lscpu command, which this host lacks; install util-linux"
    return None


def scope(ctx: Context, platform: Platform, variants: Sequence[Variant]) -> Scope:
    """Find the host's limits before any work, so that none is later taken for a bad wheel."""
    cpu, own_cpus = ctx.settings.emulate, {}
    if cpu is None and ctx.settings.smoke != "audit" and emulator.is_available(ctx, platform):
        cpu = variants[0].oldest_cpu
        own_cpus = {each.name: each.oldest_cpu for each in variants[1:] if each.oldest_cpu}
        ctx.chose("emulate", cpu, f"the oldest CPU that runs {variants[0].name}")
    asked = ctx.settings.smoke or ("generate" if cpu else "serve")
    blocked: dict[Level, str] = {}
    reason = None
    for level in levels.listed(asked)[1:]:
        if not levels.reaches(asked, level):
            reason = f"--smoke {asked} stops before it"
        elif not reason and level == "serve" and cpu:  # the later levels do run under emulation
            blocked[level] = (
                "the server compiles the model for the host's CPU, not the emulated one"
            )
            ctx.reporter.warn(f"`serve` is not checked here: {blocked[level]}")
        elif not reason and (reason := _obstacle(ctx, level, platform, variants[0], bool(cpu))):
            ctx.reporter.warn(f"the checks stop before `{level}` here: {reason}")
        if reason:
            blocked[level] = reason
    small = resources.free_shared_memory() < resources.SHARED_MEMORY
    if small and "serve" not in blocked:
        ctx.reporter.warn("/dev/shm has under 400 MiB free, so `serve` will use no worker process")
    return Scope(asked, blocked, cpu, small, own_cpus)


def _loaded(variants: Sequence[Variant], done: Sequence[Check]) -> list[Variant]:
    passed = {check.name for check in done if check.status == "passed"}
    return [variant for variant in variants if f"kernels.{variant.name}.load" in passed]


def _kernels(
    box: Sandbox, wheel: Wheel, variants: Sequence[Variant], modules: Sequence[str]
) -> list[Check]:
    done: list[Check] = []
    for variant in variants:  # a process each, since all of them register the same operators
        done += box.run_checks(
            _SCRIPTS / "check_kernels.py",
            _kernel_checks(variant),
            library=next(box.venv.site_packages.glob(f"vllm/{variant.module}.*so")),
            cpu_flags=variant.cpu_flags,
            features=variant.features,
            tuned=_tuned(variant),
            dtypes=list(variant.dtypes),
            onednn=promises_onednn(wheel.version),
        )
    if checks.failed(done):
        return done + levels.not_run(["kernels.selection"], "a kernel check failed")
    runnable = _loaded(variants, done)
    return done + box.run_checks(
        _SCRIPTS / "check_selection.py",
        {"selection": "kernels.selection"},
        wanted=runnable[-1].module if runnable else None,
        modules=modules,
    )


def in_vllm(
    box: Sandbox, level: Level, scope: Scope, wheel: Wheel, variant: Variant
) -> list[Check]:
    """The checks that run once for each variant, with vLLM made to load that one."""
    chosen = {"FORGE_CPU_VARIANT": variant.name}
    if level == "generate":
        return box.check_generation(f"generate.{variant.name}", chosen, engine=ENGINE)
    box = replace(box, env=box.env | chosen | variant.held_to | _IN_FORKS)
    if level == "models":
        found = model_checks.check(box, wheel, variant, scope.small_shared_memory)
    else:
        found = upstream_checks.check(box, variant)
    box.ctx.log.mark_recovered()  # the errors that were expected are the cause of nothing
    return found


def _each_variant(
    box: Sandbox,
    level: Level,
    scope: Scope,
    wheel: Wheel,
    variants: Sequence[Variant],
    earlier: Sequence[Check],
) -> Iterator[Check]:
    runnable = _loaded(variants, earlier)
    reasons = {check.name: check.reason for check in earlier}
    for variant in variants:
        names = _names(box.ctx, level, [variant], bool(scope.emulated_cpu))
        if variant not in runnable:
            yield from levels.not_run(names, reasons[f"kernels.{variant.name}.load"])
        elif _LOADER not in wheel.files and variant != runnable[-1]:
            yield from levels.not_run(names, "this wheel always loads the best variant")
        else:
            yield from in_vllm(box, level, scope, wheel, variant)


def _on_each_cpu(
    box: Sandbox, scope: Scope, variants: Sequence[Variant]
) -> Iterator[tuple[Sandbox, str | None, list[Variant]]]:
    for cpu, same in groupby(variants, lambda variant: scope.cpu_for(variant.name)):
        yield replace(box, env=box.env | ({CPU_VARIABLE: cpu} if cpu else {})), cpu, list(same)


def _server(box: Sandbox, scope: Scope, inspects_ahead: bool = False) -> Server:
    from vllm_forge.smoke.server import Server  # requests is slow to import

    return Server(box, scope.small_shared_memory, inspects_ahead=inspects_ahead)


def _has_room_for_two() -> bool:
    """For the server to start beside the earlier levels. It keeps only one core busy."""
    needed = (_MEMORY["serve"] + _MEMORY["generate"]) * resources.GIB
    return resources.cores() > 1 and resources.free_memory() >= needed


def run_checks(
    ctx: Context, target: CpuTarget, scope: Scope, shared: CheckEnvironment | None, wheel: Wheel
) -> list[Check]:
    """Every check after the audit, each as passed, failed or not run."""
    variants = held_variants(wheel, target)
    modules = [variant.module for variant in variants]
    done: list[Check] = []
    with ExitStack() as stack:
        box = shared and stack.enter_context(sandbox.install(ctx, shared, [wheel]))
        early = None
        if box and scope.runs("serve") and _has_room_for_two():
            # With several variants, the earlier levels take longer than the server anyway.
            early = stack.enter_context(_server(box, scope, inspects_ahead=len(variants) == 1))
            early.warm_caches()
        for level in levels.listed(scope.asked)[1:]:
            reason = "an earlier check failed" if checks.failed(done) else scope.blocked.get(level)
            if reason or not box:
                done += levels.not_run(
                    _names(ctx, level, variants, bool(scope.emulated_cpu)), reason
                )
                continue
            for there, cpu, some in _on_each_cpu(box, scope, variants):
                ctx.reporter.note(f"checking {level}" + (f" on QEMU's {cpu}" if cpu else ""))
                if level == "kernels":
                    found = _kernels(there, wheel, some, modules)
                elif level != "serve":
                    found = list(_each_variant(there, level, scope, wheel, some, done))
                else:
                    found = (early or _server(there, scope)).check()
                done += levels.ran_on(found, cpu, ctx.host.cpu)
    return done
