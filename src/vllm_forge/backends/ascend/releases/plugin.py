"""Which vllm-ascend is meant: its source, its published wheels and what it pins."""

from __future__ import annotations

from dataclasses import dataclass, replace

from packaging.version import Version

from vllm_forge.backends.ascend import recipe, schema
from vllm_forge.backends.ascend.releases import pins, published, stacks
from vllm_forge.backends.ascend.request import AscendRequest, match, refuse_if_too_old
from vllm_forge.backends.ascend.schema import Ascend, Stack
from vllm_forge.context import Context
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Archive, Pin, Release
from vllm_forge.sources import pulls, tree
from vllm_forge.sources.origin import Origin, own, released
from vllm_forge.sources.tree import Patch

NAME = published.NAME


@dataclass(frozen=True)
class Plugin:
    origin: Origin
    patches: list[Patch]
    stack: Stack
    wheels: tuple[Archive, ...]
    deps: dict[str, Pin]
    listed: Ascend
    """Its own listed stack or the next one, whose glibc and tested pins it takes."""

    @property
    def release(self) -> Release:
        """The data of its vLLM, or of the nearest that is listed."""
        found = catalog.release(self.stack.vllm) or catalog.release(self.listed.stack.vllm)
        assert found is not None
        return found

    def wheel_for(self, ctx: Context, request: AscendRequest, python: str) -> Archive | None:
        return published.wheel(
            ctx, request.target, self.stack.plugin, self.wheels, python, request.arch
        )


def identify(ctx: Context, request: AscendRequest) -> Plugin:
    """Only a listed release without patches is known without its source."""
    asked, wheels = request.plugin, []
    assert asked is not None
    if isinstance(asked, str):
        origin = own(ctx, NAME, asked, "--plugin")
    else:
        if isinstance(asked, Ascend):
            source, wheels = asked.source, list(asked.wheels)
        else:
            source, wheels = published.release(ctx, str(asked))
        origin = released(NAME, source)
    changes = tree.series(pulls.before(ctx, origin, request.plugin_patches), ())
    if isinstance(asked, Ascend) and not changes:
        return Plugin(origin, changes, asked.stack, asked.wheels, asked.deps, asked)
    source_tree = tree.prepare(ctx, origin.fetch(ctx), changes).path
    stack = pins.read(source_tree, origin.version)
    oldest = Version(recipe.load().oldest_release)
    if origin.version and Version(origin.version.base_version) < oldest <= Version(stack.vllm):
        ctx.reporter.warn(
            f"{origin.name} starts from {NAME} {origin.version} by its tags, which is older than "
            f"its code. It is built as {stack.vllm}, the release that its Dockerfile names."
        )
        origin = replace(origin, version=Version(stack.vllm))
    if origin.version:
        stack = stack.model_copy(update={"plugin": str(origin.version)})
    refuse_if_too_old(NAME, Version(stack.plugin))
    match(request, stack)
    ctx.reporter.note(f"the plugin's source pins {stacks.describe(stack)}")
    later = (each for each in schema.stacks() if Version(each.stack.vllm) >= Version(stack.vllm))
    listed = next(later, schema.stacks()[-1])
    return Plugin(origin, changes, stack, tuple(wheels), pins.third_party(source_tree), listed)
