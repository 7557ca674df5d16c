"""All that is decided about an Ascend build before its environment is made."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.version import Version

from vllm_forge.backends.ascend import recipe
from vllm_forge.backends.ascend.compile import kernel_choice
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.releases import default_stack, plugin, stacks
from vllm_forge.backends.ascend.releases.plugin import Plugin
from vllm_forge.backends.ascend.request import OLDEST_GLIBC, AscendRequest
from vllm_forge.backends.ascend.schema import Stack
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog, options
from vllm_forge.matrix.schema import Archive, Platform
from vllm_forge.smoke import environment
from vllm_forge.sources import deps, listing, origin, pulls, tree
from vllm_forge.sources.origin import Origin
from vllm_forge.sources.tree import Patch
from vllm_forge.wheels import policy


@dataclass(frozen=True)
class AscendPlan:
    request: AscendRequest
    plugin: Plugin
    vllm: Origin
    patches: list[Patch]
    python: python.Choice
    kernels: Cann | Archive
    """The CANN that compiles the plugin, or the plugin's published wheel."""
    deps: list[deps.Dep]
    platform: Platform
    """The hosts' architecture, and the glibc that the lock is for."""

    @property
    def version(self) -> str:
        """Of the vLLM wheel. `empty` is upstream's word for no device."""
        changes = [self.vllm.sha256] if self.vllm.snapshot else []
        changes += [patch.sha256 for patch in self.patches if patch.origin == "user"]
        own = options.own_label(self.request.local_version, changes)
        return f"{self.plugin.stack.vllm}+{'.'.join(['empty', *own])}"

    @property
    def plugin_version(self) -> str:
        changes = [self.plugin.origin.sha256] if self.plugin.origin.snapshot else []
        changes += [patch.sha256 for patch in self.plugin.patches]
        changes += [dep.identity for dep in self.deps if dep.identity != _pinned(dep)]
        own = options.own_label(self.request.local_version, changes) if changes else []
        return "+".join([self.plugin.stack.plugin, *own])

    @property
    def operators(self) -> tuple[str, ...]:
        return self.plugin.stack.operators.get(self.request.target.kernel_folder, ())

    @property
    def left_out(self) -> dict[str, str]:
        losses, too_new = (
            catalog.defaults().losses,
            self.plugin.release.too_new_for(self.platform.lock_glibc),
        )
        return {name: losses[name] for name in (*recipe.load().drop, *too_new) if name in losses}

    @property
    def folder(self) -> str:
        request, stack, glibc = self.request, self.plugin.stack, self.platform.lock_glibc
        words = [
            options.result_folder(
                self.version,
                request.build_number,
                request.arch,
                py=(self.python.minor, python.default(stack.pythons)),
                glibc=(glibc, max(glibc, self.plugin.listed.glibc, key=Version)),
            )
        ]
        if self.plugin_version != stack.vllm:
            words.append(f"plugin{self.plugin_version}")
        return "-".join([*words, *["prebuilt"] * isinstance(self.kernels, Archive)])


def _pinned(dep: deps.Dep) -> str:
    return deps.Dep(dep.name, dep.pin).identity


def lock_glibc(chosen: Plugin, hosts: Version | None) -> str:
    """A lock for one glibc installs on every later one, so two locks serve all hosts."""
    usual = chosen.listed.glibc
    return OLDEST_GLIBC if hosts and hosts < Version(usual) else usual


def vllm_origin(ctx: Context, request: AscendRequest, stack: Stack) -> Origin:
    if ctx.settings.source:
        found, version = origin.own_vllm(
            ctx, ctx.settings.source, request.vllm, Version(recipe.load().oldest_release)
        )
        if version != Version(stack.vllm):
            raise RequestError(
                f"{found.name} starts from vLLM {version} by its tags or its PKG-INFO, and the "
                f"plugin is for vLLM {stack.vllm}.",
                "Name the source's release with --vllm, which also chooses the stack. "
                + stacks.advice(version.base_version),
            )
        return found
    listed = catalog.release(stack.vllm)
    file = listed.source if listed else listing.published(ctx, "vllm", stack.vllm)[0]
    return origin.released("vllm", file)


def make(ctx: Context, request: AscendRequest, found: Cann | None) -> AscendPlan:
    environment.check_model(ctx)
    request = default_stack.pick(ctx, request, found)
    kernel_choice.refuse_early(ctx, request, found)
    chosen = plugin.identify(ctx, request)
    stack, vllm = chosen.stack, vllm_origin(ctx, request, chosen.stack)
    changes = tree.series(pulls.before(ctx, vllm, request.patches), chosen.listed.patches)
    interpreter = python.choose(ctx, stack.pythons)
    kernels = kernel_choice.kernels(ctx, request, chosen, interpreter.minor, found)
    compiles = isinstance(kernels, Cann) and request.target.kernel_folder in stack.operators
    pins = chosen.deps if compiles else {}
    supplied = options.deps(ctx.settings.dep, f"This build of {request.target.name}", pins)
    if isinstance(kernels, Archive):
        glibc = max(lock_glibc(chosen, request.glibc), policy.glibc(kernels.file), key=Version)
    else:
        glibc = lock_glibc(chosen, request.glibc or Version(ctx.host.glibc or OLDEST_GLIBC))
    return AscendPlan(
        request=request,
        plugin=chosen,
        vllm=vllm,
        patches=changes,
        python=interpreter,
        kernels=kernels,
        deps=[deps.locate(ctx, name, pin, supplied.get(name)) for name, pin in pins.items()],
        platform=catalog.platforms()[request.arch].with_lock_for(glibc),
    )
