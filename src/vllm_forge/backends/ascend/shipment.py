"""What a bundle for an Ascend target holds."""

from __future__ import annotations

from packaging.version import Version

from vllm_forge.backends.ascend import lock, plan, recipe
from vllm_forge.backends.ascend.releases import default_stack, plugin
from vllm_forge.backends.ascend.request import cann_option, from_settings
from vllm_forge.bundles.inputs import Inputs
from vllm_forge.bundles.shipment import Shipment
from vllm_forge.context import Context
from vllm_forge.envs import ccache, extras, python
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog, options
from vllm_forge.sources import deps, listing, pulls


def gather(ctx: Context, inputs: Inputs) -> Shipment:
    """With what both kinds of --kernels need, since only the other machine knows if it has CANN."""
    asked, kernels = (
        default_stack.pick(ctx, from_settings(ctx.settings, ctx.host)),
        ctx.settings.kernels,
    )
    if cann_option(ctx.settings)[1]:
        raise RequestError("A bundle cannot hold CANN.", "Give --cann a version, or leave it out.")
    chosen = plugin.identify(ctx, asked)
    interpreter = python.provide(ctx, python.choose(ctx, chosen.stack.pythons))
    may_take = not asked.changes_plugin and kernels != "source"
    wheel = chosen.wheel_for(ctx, asked, interpreter.minor) if may_take else None
    if kernels == "prebuilt" and not wheel:
        raise RequestError(
            "The plugin has no published wheel for these options.", "Use --kernels source."
        )
    pins = {} if kernels == "prebuilt" else chosen.deps
    own = options.deps(ctx.settings.dep, asked.target.name, pins)
    wanted = [deps.locate(ctx, name, pin, own.get(name)) for name, pin in pins.items()]
    vllm = plan.vllm_origin(ctx, asked, chosen.stack)
    platform = catalog.platforms()[asked.arch].with_lock_for(plan.lock_glibc(chosen, asked.glibc))

    origins = (vllm, chosen.origin)
    made, described = lock.without_building(ctx, asked, chosen, platform, interpreter)
    for option, origin in zip(("source", "plugin"), origins, strict=True):
        inputs.add_source(option, origin)
    inputs.add_patches("patch", asked.patches)
    inputs.add_patches("plugin_patch", asked.plugin_patches)
    inputs.add_deps(wanted)
    caching = None if kernels == "prebuilt" else ccache.lock(asked.arch)
    tools_needed = ", ".join(recipe.load().host_tools)
    return Shipment(
        arch=asked.arch,
        platform=platform,
        python=interpreter,
        lock=made.text,
        extras=extras.offered(described.metadata, {}, interpreter.minor, asked.arch),
        own=[OwnWheel.of(described.metadata), OwnWheel(plugin.NAME, chosen.stack.plugin)],
        conda=[catalog.python_lock(interpreter.minor, asked.arch), *filter(None, [caching])],
        archives=[origin.fetch(ctx).path for origin in origins if origin.archive]
        + [path for origin in origins for path in pulls.files(ctx, origin)]
        + ([listing.fetch(ctx, plugin.NAME, wheel)] if wheel else []),
        deps=[dep for dep in wanted if not dep.path],
        fixed_options={"vllm": chosen.stack.vllm, **pulls.pinned(ctx)}
        | ({"plugin": chosen.stack.plugin} if isinstance(asked.plugin, Version) else {}),
        not_included=[
            f"CANN {chosen.stack.cann} with its ops package and NNAL, and the NPU's driver",
            *(
                [f"the tools that compile the plugin: {tools_needed}"]
                if kernels != "prebuilt"
                else []
            ),
            *(f"{name}, which no configured index has" for name in made.unresolved),
        ],
    )
