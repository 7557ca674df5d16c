"""What a build of one target takes from the network, for a machine of a given architecture."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from vllm_forge.backends import common, upstream
from vllm_forge.backends.ascend import lock, plugin, recipe
from vllm_forge.backends.ascend import work as ascend_work
from vllm_forge.backends.cpu import metadata
from vllm_forge.backends.cpu.backend import CpuJob
from vllm_forge.bundles.inputs import Inputs
from vllm_forge.context import Context
from vllm_forge.envs import ccache, python
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.matrix import ascend, catalog, options, request
from vllm_forge.matrix.schema import CondaLock, RequirementRules, Target
from vllm_forge.sources import deps, listing, tree

_MODELS = "models; the checks make their own"


@dataclass(frozen=True)
class Shipment:
    arch: str
    """Of the machine that builds."""
    machine: Target
    """The architecture and glibc that the lock is for."""
    python: python.Python
    lock: str
    conda: list[CondaLock]
    archives: list[Path]
    deps: list[deps.Dep]
    """Those that come from their pins."""
    settled: dict[str, str]
    """Options that the other machine must not choose anew."""
    not_included: list[str]


def for_cpu(ctx: Context, inputs: Inputs) -> Shipment:
    builder = ctx.settings.arch
    ctx.settings = ctx.settings.model_copy(update={"arch": None, "smoke": "audit"})
    asked = request.from_settings(ctx.settings, ctx.host)
    target, arch = asked.target, builder or asked.target.arch
    if arch not in target.toolchains:
        raise invalid_choice(f"machine for {target.name}", arch, target.toolchains)
    job = CpuJob(ctx, asked)
    work, fetched = job.work, job.fetch()
    interpreter = python.provide(ctx, work.python)
    made = metadata.make(ctx, work.plan, job.patch(fetched)["vllm"], interpreter)
    inputs.add_source("source", work.origin)
    inputs.add_patches("patch", asked.patches)
    inputs.add_deps(asked.deps)
    conda = [catalog.conda_lock(target.toolchains[arch]), *filter(None, [ccache.lock(arch)])]
    conda += [catalog.python_lock(interpreter.minor, each) for each in sorted({arch, target.arch})]
    if qemu := target.emulation.qemu.get(arch):
        conda += map(catalog.conda_lock, (qemu, *target.emulation.systems.values()))
    return Shipment(
        arch=arch,
        machine=target,
        python=interpreter,
        lock=made.lock,
        conda=conda,
        archives=[fetched["vllm"].path] if work.origin.archive else [],
        deps=[dep for dep in work.deps if not dep.path],
        settled={"vllm": work.plan.release.version, "onednn": work.plan.onednn},
        not_included=[_MODELS],
    )


def for_ascend(ctx: Context, inputs: Inputs) -> Shipment:
    """With what both kinds of --kernels need, since only the other machine knows if it has CANN."""
    asked, kernels = ascend.from_settings(ctx.settings, ctx.host), ctx.settings.kernels
    if ascend.cann_option(ctx.settings)[1]:
        raise RequestError("A bundle cannot hold CANN.", "Give --cann a version, or leave it out.")
    chosen = plugin.settle(ctx, asked)
    interpreter = python.provide(ctx, python.choose(ctx, chosen.stack.pythons))
    may_take = asked.target.prebuilt and not asked.changes_plugin and kernels != "source"
    wheel = chosen.wheel_for(interpreter.minor, asked.arch) if may_take else None
    if kernels == "prebuilt" and not wheel:
        raise RequestError("No published wheel of the plugin fits.", "Use --kernels source.")
    pins = {} if kernels == "prebuilt" else chosen.deps
    own = options.deps(ctx.settings.dep, asked.target.name, pins)
    wanted = [deps.settle(name, pin, own.get(name)) for name, pin in pins.items()]
    changes = tree.series(asked.patches, chosen.listed.patches)
    vllm = ascend_work.vllm_origin(ctx, asked, chosen.stack)
    machine = catalog.machine(asked.arch, ascend_work.lock_glibc(chosen, asked.glibc))

    origins = (vllm, chosen.origin)
    release = chosen.stack.vllm if vllm.snapshot else None
    source = tree.prepare(ctx, vllm.fetch(ctx), changes, release=release)
    tools = common.build_tools(ctx, interpreter)
    described = upstream.describe(ctx, source, chosen.stack.vllm, "empty", tools).distribution
    needs = upstream.requirements(described.requires or (), RequirementRules())[""]
    tree_of_plugin = tree.prepare(ctx, chosen.origin.fetch(ctx), chosen.patches).path
    made = lock.make(ctx, asked.target, chosen, machine, interpreter, needs, tree_of_plugin)
    for option, origin in zip(("source", "plugin"), origins, strict=True):
        inputs.add_source(option, origin)
    inputs.add_patches("patch", asked.patches)
    inputs.add_patches("plugin_patch", asked.plugin_patches)
    inputs.add_deps(own)
    tools_needed = ", ".join(recipe.load().host_tools)
    return Shipment(
        arch=asked.arch,
        machine=machine,
        python=interpreter,
        lock=made.text,
        conda=[catalog.python_lock(interpreter.minor, asked.arch)],
        archives=[origin.fetch(ctx).path for origin in origins if origin.archive]
        + ([listing.fetch(ctx, plugin.NAME, wheel)] if wheel else []),
        deps=[dep for dep in wanted if not dep.path],
        settled={"vllm": chosen.stack.vllm},
        not_included=[
            f"CANN and NNAL {chosen.stack.cann}, and the NPU's driver",
            *(
                [f"the tools that compile the plugin: {tools_needed}"]
                if kernels != "prebuilt"
                else []
            ),
            *(f"{name}, which no configured index has" for name in made.unresolved),
            _MODELS,
        ],
    )
