"""What a bundle for a CPU target holds."""

from __future__ import annotations

from vllm_forge.backends.cpu import metadata, request
from vllm_forge.backends.cpu.job import CpuJob
from vllm_forge.bundles.inputs import Inputs
from vllm_forge.bundles.shipment import Shipment
from vllm_forge.context import Context
from vllm_forge.envs import ccache, python
from vllm_forge.errors import invalid_choice
from vllm_forge.matrix import catalog
from vllm_forge.sources import pulls


def gather(ctx: Context, inputs: Inputs) -> Shipment:
    builder = ctx.settings.arch
    ctx = ctx.with_settings(arch=None, smoke="audit")
    asked = request.from_settings(ctx.settings, ctx.host)
    platform, arch = asked.platform, builder or asked.platform.arch
    if arch not in platform.toolchains:
        raise invalid_choice(f"machine for {asked.target.name}", arch, platform.toolchains)
    job = CpuJob(ctx, asked)
    plan, fetched = job.plan, job.fetch()
    interpreter = python.provide(ctx, plan.interpreter)
    made = metadata.make(ctx, plan, job.patch(fetched)["vllm"], interpreter)
    inputs.add_source("source", plan.origin)
    inputs.add_patches("patch", asked.patches)
    inputs.add_deps(plan.deps)
    conda = [catalog.conda_lock(platform.toolchains[arch]), *filter(None, [ccache.lock(arch)])]
    conda += [
        catalog.python_lock(interpreter.minor, each) for each in sorted({arch, platform.arch})
    ]
    if qemu := platform.emulation.qemu.get(arch):
        conda += map(catalog.conda_lock, (qemu, *platform.emulation.systems.values()))
    return Shipment(
        arch=arch,
        platform=platform,
        python=interpreter,
        lock=made.lock,
        extras=made.extras,
        own=[made.own],
        further_locks=[catalog.test_tools_lock().read_text(encoding="utf-8")],
        conda=conda,
        archives=pulls.files(ctx, plan.origin)
        + ([fetched["vllm"].path] if plan.origin.archive else []),
        deps=[dep for dep in plan.deps if not dep.path],
        fixed_options={
            "vllm": "+".join(filter(None, [plan.release.version, plan.commit])),
            "onednn": plan.onednn,
            **pulls.pinned(ctx),
        },
    )
