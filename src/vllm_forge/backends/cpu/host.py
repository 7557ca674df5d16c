"""What this host's CPU can run, and how a server is best placed on it."""

from __future__ import annotations

import os
import shutil

from packaging.version import Version

from vllm_forge import process
from vllm_forge.backends.cpu import schema
from vllm_forge.backends.cpu.checks import abilities
from vllm_forge.backends.cpu.compile import tuning
from vllm_forge.backends.cpu.schema import Variant
from vllm_forge.backends.protocol import HostReport, Note
from vllm_forge.context import Context
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import HostError
from vllm_forge.host import numa, resources
from vllm_forge.models.machine import Machine
from vllm_forge.models.placement import Placement
from vllm_forge.wheels.manifest import Ability, Manifest

_BIND = "VLLM_CPU_OMP_THREADS_BIND"


def _runnable(ctx: Context) -> list[Variant]:
    target = schema.target_for(ctx.host.arch)
    return [v for v in target.all_variants if not v.lacking(ctx.host.flags)] if target else []


def _has_lscpu() -> bool:
    return bool(shutil.which("lscpu", path=process.search_path()))


def examine(ctx: Context) -> HostReport:
    host, variants = ctx.host, _runnable(ctx)
    if not (target := schema.target_for(host.arch)):
        return HostReport([Note("cpu", host.arch)])
    notes = (
        []
        if _has_lscpu()
        else [Note("lscpu", "missing; vLLM runs it", "warning", "Install util-linux.")]
    )
    if not variants:
        lacking = ", ".join(target.variants[0].lacking(host.flags))
        fix = "It can build the wheel, but not run it. Give a virtual machine the host's CPU."
        return HostReport([Note("cpu", f"{host.cpu} lacks {lacking}", "warning", fix), *notes])
    options = {"target": target.name, "isa": [v for v in variants if v in target.variants][-1].name}
    if tuning.tuned(variants[0], tuning.table()).lacking(host.flags):
        options["tuning"] = "off"
    if host.glibc and Version(host.glibc) < Version(target.platform.lock_glibc):
        options["glibc"] = host.glibc
    runs = Note("cpu", f"{host.cpu}; runs {', '.join(variant.name for variant in variants)}")
    return HostReport([runs, *notes], options)


def check_hardware(ctx: Context, record: Manifest) -> None:
    if lacking := [flag for flag in record.requires.cpu_flags if flag not in ctx.host.flags]:
        raise HostError(
            f"This CPU lacks {', '.join(lacking)}, which {record.version} needs.",
            "Build with --isa native on this host, or with the options that `doctor` names.",
        )


def _as_built(variant: Variant, installed: Manifest | None) -> Variant:
    """With no installation, as a default build would have it."""
    if not installed:
        return tuning.tuned(variant, tuning.table())
    own = (each.tuning for each in installed.variants if each.name == variant.name)
    return tuning.tuned(variant, next(own, ()))


def _abilities(ctx: Context, variant: Variant, installed: Manifest | None) -> dict[str, Ability]:
    """From the wheel's own table if it has one, less what this CPU lacks the flags for."""
    built = (
        each for each in (installed.variants if installed else ()) if each.name == variant.name
    )
    table = abilities.usual(variant, not installed or installed.onednn != "none")
    table |= next((each.abilities for each in built), {})
    for name, row in table.items():
        if lacking := [flag for flag in row.cpu_flags if flag not in ctx.host.flags]:
            reason = f"this CPU lacks {', '.join(lacking)}"
            table[name] = row.model_copy(update={"runs": False, "reason": reason})
    return table


def _elsewhere(ctx: Context, own: Variant, ability: str) -> str | None:
    for target in sorted(schema.targets().values(), key=lambda t: ctx.host.arch not in t.arches):
        for variant in (_as_built(each, None) for each in target.variants):
            if not (row := abilities.usual(variant)[ability]).runs:
                continue
            needed = (*row.cpu_flags, *variant.cpu_flags)
            if lacking := next((flag for flag in needed if flag not in ctx.host.flags), None):
                name = f"The {variant.name} variant of {target.name}"
                return f"{name} runs it, on a CPU that has {lacking}."
            option = f"--isa {variant.name}"
            if variant.name == own.name:
                option = "--tuning on" if abilities.table()[ability].tuning else "--onednn source"
            return f"This CPU runs it with a wheel that is built with {option}."
    return None


def machine(ctx: Context, installed: Manifest | None) -> Machine | None:
    held = {variant.name for variant in installed.variants} if installed else None
    if not (variants := [v for v in _runnable(ctx) if held is None or v.name in held]):
        return None
    wanted = os.environ.get("FORGE_CPU_VARIANT")
    variant = _as_built(next((v for v in variants if v.name == wanted), variants[-1]), installed)
    native = tuple(d for d, how in variant.dtypes.items() if how == "native" and d != "float32")
    works = tuple(variant.dtypes)
    table = _abilities(ctx, variant, installed)
    lacking = [name for name, row in table.items() if not row.runs]
    has_amx = "amx" in variant.features and "amx_tile" in ctx.host.flags
    widened = ("float16",) if has_amx else ("bfloat16", "float16")
    return Machine(
        variant.name,
        False,
        native,
        works,
        numa.nodes(),
        resources.free_memory(),
        widened=widened if "products" in variant.tuning else (),
        quota=resources.cpu_quota(),
        shared_memory=resources.free_shared_memory(),
        abilities=table,
        elsewhere={name: text for name in lacking if (text := _elsewhere(ctx, variant, name))},
        enabled_by={
            name: row.enabled_by for name, row in abilities.table().items() if row.enabled_by
        },
    )


def variables(placed: Placement) -> dict[str, str]:
    if placed.is_bound:
        return {_BIND: "|".join(",".join(map(str, node.cores)) for node in placed.nodes)}
    alone = {} if placed.shared_memory else {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return {_BIND: "nobind", "OMP_NUM_THREADS": str(placed.threads)} | alone


def server_environment(
    ctx: Context, venv: Venv, placed: Placement | None, env: dict[str, str]
) -> dict[str, str]:
    if not _has_lscpu():
        raise HostError("vLLM needs the lscpu command.", "Install util-linux.")
    # Only x86 has Intel's OpenMP. vLLM would preload torch's by itself, but too late for a fork.
    site = venv.site_packages
    openmp = [*venv.root.glob("lib/libiomp5.so"), *site.glob("torch.libs/libgomp*.so*")]
    openmp += site.glob("torch/lib/libgomp*.so*")
    preloads = [*site.glob("vllm/libs/libtcmalloc*.so*"), *openmp[:1]]
    ours = {"LD_PRELOAD": ":".join(map(str, preloads))}
    if placed is None:
        return ours | env
    if not placed.shared_memory:
        ctx.reporter.warn("/dev/shm has under 400 MiB free, so vLLM runs slower, in one process")
    # vLLM takes its memory from the node of its lowest CPU, and inherits its CPUs from us.
    if not (placed.is_bound or _BIND in env) and len(numa.nodes()) > 1:
        os.sched_setaffinity(0, placed.nodes[0].cores)
    return ours | variables(placed) | env
