"""The lock of an Ascend stack, and the requirements that no configured index can meet."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_forge.backends import common, upstream
from vllm_forge.backends.ascend import plan, recipe
from vllm_forge.backends.ascend.releases import pins, published
from vllm_forge.backends.ascend.releases.plugin import Plugin
from vllm_forge.backends.ascend.request import AscendRequest
from vllm_forge.backends.ascend.schema import AscendTarget, Stack
from vllm_forge.context import Context
from vllm_forge.envs import own_packages, runtime, uv
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.envs.python import Python
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Platform, RequirementRules
from vllm_forge.network import indexes
from vllm_forge.sources import listing, pulls, tree


@dataclass(frozen=True)
class Lock:
    text: str
    unresolved: tuple[str, ...]
    overrides: tuple[str, ...]
    """The requirements that it follows in place of the wheels' own."""


def _offers(ctx: Context, index: str | None, requirement: Requirement) -> bool:
    files = listing.files(ctx, index, requirement.name) if index else []
    versions = {file.version for file in files if file.name.endswith(".whl")}
    return any(requirement.specifier.contains(version, prereleases=True) for version in versions)


def _without_label(requirement: Requirement) -> Requirement:
    """torch==X+cpu would rule out the main index, while torch==X is met by both builds."""
    if canonicalize_name(requirement.name) in uv.TORCH_FAMILY:
        public = (str(spec).partition("+")[0] for spec in requirement.specifier)
        requirement.specifier = SpecifierSet(",".join(public))
    return requirement


def _needs_cpu_torch(torch_npu: str) -> bool:
    return Version(torch_npu) >= Version(recipe.load().needs_cpu_torch_from)


def _own(
    target: AscendTarget, stack: Stack, source: Path, cuda: bool
) -> tuple[list[Requirement], list[str]]:
    """What the plugin needs, and which of that is not what its wheel says."""
    own = [_without_label(item) for item in pins.requirements(source)]
    corrected = []
    for item in own:
        is_torch_npu = canonicalize_name(item.name) == "torch-npu"
        if is_torch_npu and pins.exact_version(item) != stack.torch_npu and not cuda:
            item.specifier = SpecifierSet(f"=={stack.torch_npu}")
            corrected.append(str(item))
    if stack.linear_attention and (word := target.linear_attention_word):
        own.append(Requirement(f"flash-linear-attention-npu-{word}=={stack.linear_attention}"))
    return own, corrected


def _clashes(ctx: Context, vllm: Iterable[Requirement], own: Iterable[Requirement]) -> list[str]:
    """The requirement that wins, for each package of which no version suits both wheels.

    The plugin was tested with an exact version that it names. A mere limit may be left over from an
    earlier vLLM, and would drag that package's own dependencies below what this vLLM needs.
    """
    theirs, found = {canonicalize_name(item.name): item for item in vllm if item.specifier}, []
    for item in own:
        if item.specifier and (other := theirs.get(canonicalize_name(item.name))):
            both = Requirement(f"{item.name}{item.specifier & other.specifier}")
            if not _offers(ctx, indexes.main_index(ctx.settings), both):
                extras = f"[{','.join(sorted(item.extras | other.extras))}]"
                winner = item if pins.exact_version(item) else other
                found.append(str(Requirement(f"{item.name}{extras}{winner.specifier}")))
    return found


def _resolve(
    ctx: Context,
    target: AscendTarget,
    plugin: Plugin,
    platform: Platform,
    python: Python,
    vllm: Iterable[str],
    source: Path,
    wheels: Sequence[OwnWheel],
    cuda: bool,
) -> Lock:
    """With `cuda`, torch-npu is the version that the source pins, not that of upstream's table."""
    stack, settings = plugin.stack, recipe.load()
    dropped = [*settings.drop, *target.drop, *plugin.release.too_new_for(platform.lock_glibc)]
    (own, corrected), needed = _own(target, stack, source, cuda), list(map(Requirement, vllm))
    wanted = [r for r in (*needed, *own) if canonicalize_name(r.name) not in dropped]
    tested = catalog.tested_lock("ascend", plugin.listed.stack.plugin, platform.arch)
    preferred = runtime.tested_pins(ctx, tested)
    uv_platform = runtime.uv_platform(platform)
    overrides = [*settings.overrides, f"torch=={stack.torch}"]  # torch-npu asks for +cpu

    def resolve(folder: Path) -> None:
        main, other = indexes.main_index(ctx.settings), published.huaweis_index(ctx)
        # uv takes all overrides of one package together, so ours must stay the only one.
        settled = {*dropped, *(canonicalize_name(Requirement(each).name) for each in overrides)}
        clashes = _clashes(
            ctx, needed, (r for r in own if canonicalize_name(r.name) not in settled)
        )
        exact = (item for item in own if item in wanted and pins.exact_version(item))
        ours = {wheel.name for wheel in wheels}
        others = (item for item in exact if canonicalize_name(item.name) not in ours)
        lacking = [item for item in others if not _offers(ctx, main, item)]
        from_vendor: dict[str, list[str]] = {}
        unresolved = []
        for item in lacking:
            places = uv.with_nightly(other, f"{item.name}=={pins.exact_version(item)}")
            if index := next((each for each in places if _offers(ctx, each, item)), None):
                from_vendor.setdefault(index, []).append(item.name)
            else:
                unresolved.append(item)
        rules = uv.Rules(
            overrides=[*overrides, *clashes],
            excluded=[*dropped, *(item.name for item in unresolved)],
            from_vendor=from_vendor,
            own=wheels,
        )
        requirements = {str(item) for item in wanted if item not in unresolved}
        text = uv.resolve(ctx, requirements, python, uv_platform, preferred, rules)
        text = own_packages.amend(ctx, text, requirements, python, uv_platform, rules)
        (folder / "lock.json").write_text(
            json.dumps([text, sorted(map(str, unresolved)), corrected + clashes])
        )

    inputs = [wanted, dropped, overrides, python.version, uv_platform, preferred, wheels]
    inputs.append(own_packages.read(ctx))
    folder = ctx.store.entry(
        "locks", [*inputs, corrected, uv.torch_index(ctx), published.huaweis_index(ctx)], resolve
    )
    text, unresolved, followed = json.loads((folder / "lock.json").read_bytes())
    return Lock(text, tuple(unresolved), tuple(followed))


def _cannot_import(lock: Lock) -> bool:
    locked = uv.pins(lock.text)
    is_cuda = any(name.startswith("nvidia-") for name in locked)
    return is_cuda and "torch-npu" in locked and _needs_cpu_torch(locked["torch-npu"].version)


def make(
    ctx: Context,
    target: AscendTarget,
    plugin: Plugin,
    platform: Platform,
    python: Python,
    vllm: Sequence[str],
    source: Path,
    own: OwnWheel,
) -> Lock:
    """`vllm` is that wheel's requirements, and `source` the plugin's."""
    wheels = [own, OwnWheel(published.NAME, plugin.stack.plugin)]
    resolve = partial(_resolve, ctx, target, plugin, platform, python, vllm, source, wheels)
    if not _cannot_import(found := resolve(cuda=False)):
        return found
    if _cannot_import(found := resolve(cuda=True)):
        return replace(found, unresolved=(*found.unresolved, f"torch=={plugin.stack.torch}+cpu"))
    why = f"{plugin.stack.torch_npu} needs torch's CPU build, which no configured index has"
    ctx.chose("torch_npu", uv.pins(found.text)["torch-npu"].version, why)
    return found


def without_building(
    ctx: Context, request: AscendRequest, plugin: Plugin, platform: Platform, python: Python
) -> tuple[Lock, upstream.Upstream]:
    """The lock that a build would make, and what its vLLM wheel would say of itself."""
    vllm, stack = plan.vllm_origin(ctx, request, plugin.stack), plugin.stack
    changes = tree.series(pulls.before(ctx, vllm, request.patches), plugin.listed.patches)
    source = tree.prepare(
        ctx, vllm.fetch(ctx), changes, release=stack.vllm if vllm.snapshot else None
    )
    described = upstream.describe(ctx, source, stack.vllm, "empty", common.build_tools(ctx, python))
    needs = upstream.requirements(described.distribution.requires or (), RequirementRules())[""]
    own = tree.prepare(ctx, plugin.origin.fetch(ctx), plugin.patches).path
    wheel = OwnWheel.of(described.metadata)
    return make(ctx, request.target, plugin, platform, python, needs, own, wheel), described
