"""`develop`: make the environment if need be, renew the mirror, and compile what has changed."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_forge.backends.cpu import schema
from vllm_forge.backends.cpu.compile import cmake, source_changes
from vllm_forge.backends.cpu.develop import check, hook, mirror, state
from vllm_forge.backends.cpu.develop import environment as making
from vllm_forge.backends.cpu.develop.kernels import Kernels
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.context import Context, check_build_path
from vllm_forge.envs import uv
from vllm_forge.errors import HostError, RequestError
from vllm_forge.installing import install_steps
from vllm_forge.matrix import options
from vllm_forge.settings import flag


def _checkout(ctx: Context) -> Path:
    if not ctx.settings.source or not (path := options.user_path(ctx.settings.source)).is_dir():
        raise RequestError(
            "`develop` needs the folder of vLLM's source that you edit.",
            "Clone or unpack the source, and give its folder to --source.",
        )
    return path.resolve()


def _check_places(ctx: Context, checkout: Path) -> None:
    prefix = ctx.settings.prefix
    if re.search(r"[\s:,]", str(prefix)):
        raise RequestError(
            f"{prefix} has a space, a colon or a comma, at which the linker would split it.",
            "Choose another --prefix.",
        )
    check_build_path(prefix, "the environment", "Choose another --prefix.")
    check_build_path(checkout, "the source", "Move the source to another folder.")
    if any(prefix.resolve().is_relative_to(checkout / name) for name in hook.MIRRORED):
        raise RequestError(f"{prefix} is among vLLM's own files.", "Choose another --prefix.")
    if prefix.is_file() or (any(prefix.glob("*")) and not (prefix / hook.HOME).is_dir()):
        raise RequestError(
            f"{prefix} exists, and `develop` did not make it.", "Choose another --prefix."
        )


def _is_usable(ctx: Context, known: state.State, checkout: Path) -> bool:
    """`clean` may have removed what it takes from the cache."""
    if (known.key, known.checkout) != (making.key(ctx, checkout), checkout):
        return False
    for place in (cached := (known.tools, *known.deps.values())):
        ctx.store.use(place)
    has_python = install_steps.has_python(uv.Venv(ctx.settings.prefix), known.python)
    return has_python and all(map(Path.is_dir, cached))


def _compile(
    ctx: Context, home: Path, known: state.State, first: CpuPlan, plan: CpuPlan
) -> tuple[state.State, Kernels, list[str]]:
    if failed := dict(plan.tuning.left_out.items() - first.tuning.left_out.items()):
        known = known.model_copy(update={"broken_tuning": known.broken_tuning | failed})
        known.save(home)
        mirror.renew(home, known)
    kernels = Kernels(ctx, home, known, plan)
    return known, kernels, kernels.compile()


def develop(ctx: Context) -> dict[str, Any]:
    if not (target := schema.target_for(ctx.host.arch)):
        raise HostError(f"We have no CPU target for {ctx.host.arch}.", "Use x86_64 or aarch64.")
    checkout, prefix = _checkout(ctx), ctx.settings.prefix
    if name := next((n for n in ("pr", "with_", "constraint") if getattr(ctx.settings, n)), None):
        raise RequestError(
            f"Your settings have {flag(name)}, which `develop` does not apply.",
            "Leave it out. Merge pull requests into your checkout, and install packages with pip.",
        )
    _check_places(ctx, checkout)
    home, isa = prefix / hook.HOME, ctx.settings.isa or "native"
    fixed: dict[str, Any] = {
        "smoke": "audit",
        "local_version": "develop",
        "source": str(checkout),
        "build_number": None,
    }
    part = ctx.with_settings(target=target.name, isa=isa, **fixed)
    with ctx.store.locked(ctx.store.place("results", prefix.resolve())):
        known = state.read(home)
        if not (known and _is_usable(part, known, checkout)):
            with part.stage("environment") as stage:
                known = making.make(part, checkout)
                stage.summary = f"Python {known.python}, vLLM {known.release.version}"
        asked = {"patches": part.settings.patch, "command": state.command(part.settings)}
        if (known := known.model_copy(update=asked)) != state.read(home):
            known.save(home)
        with part.stage("compile") as stage, mirror.locked(home):
            if said := mirror.take_over(home):
                part.reporter.warn(said)
            if not hook.is_checked(str(home)):
                mirror.renew(home, known)
            plan = mirror.fitted(home, known)
            if "environment" not in part.timings:  # which has said so
                source_changes.announce(part, plan)
            plan = replace(plan, needs_all_tuning=part.settings.tuning == "on")
            attempt = partial(_compile, part, home, known, plan)
            plan, (known, kernels, compiled) = cmake.with_fallback(part, plan, attempt)
            variables = kernels.variables()
            check.run(home, known)
            commands = kernels.write_commands()
            stage.summary = f"{len(compiled)} {'file' if len(compiled) == 1 else 'files'}"
    return {
        "prefix": str(prefix),
        "python": str(uv.Venv(prefix).python),
        "source": str(checkout),
        "version": plan.version,
        "variants": [variant.name for variant in plan.variants],
        "build_type": ctx.settings.build_type,
        "compiled": compiled,
        "compile_commands": str(commands),
        "variables": variables,
        "timings": part.timings,
    }
