"""vLLM's optional groups of dependencies, locked on top of a result's own lock."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from email.message import Message

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_forge.context import Context
from vllm_forge.envs import runtime, uv
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.envs.python import Python
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Platform

Extras = dict[str, tuple[str, ...]]
"""The requirements of each, without markers."""


def _applying(texts: Iterable[str], extra: str, python: str, arch: str) -> tuple[str, ...]:
    facts = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": arch,
    }
    found = []
    for requirement in map(Requirement, texts):
        marker, requirement.marker = requirement.marker, None
        if not marker or marker.evaluate(facts | {"extra": extra}):
            found.append(str(requirement))
    return tuple(found)


def offered(
    metadata: Message, links: Mapping[str, Sequence[str]], python: str, arch: str
) -> Extras:
    """Those of a wheel that suit our targets, and its manifest's `links` for this architecture."""
    optional = [text for text in metadata.get_all("Requires-Dist", []) if "extra ==" in text]
    names = [n for n in metadata.get_all("Provides-Extra", []) if n in catalog.defaults().extras]
    linked = {name: _applying(texts, name, python, arch) for name, texts in links.items()}
    return {name: _applying(optional, name, python, arch) for name in names} | {
        name: texts for name, texts in linked.items() if texts
    }


def choose(names: Iterable[str], available: Extras) -> Extras:
    for name in names:
        if name == "triton" and name not in available:
            raise RequestError(
                "This result does not name a triton-cpu wheel.",
                "It needs an x86 CPU build of a release that pins one. If an earlier vllm-forge "
                "built it, build it again.",
            )
        if name not in available:
            raise invalid_choice("extra for this result", name, sorted(available) or ["(none)"])
    return {name: available[name] for name in names}


def lock(
    ctx: Context,
    wanted: Extras,
    base: str,
    python: Python,
    platform: Platform,
    preferred: str = "",
    *,
    own: Sequence[OwnWheel],
) -> str:
    """Only what `base` lacks. No version in `base` moves: the wheel was checked with those."""
    requirements = [Requirement(text) for texts in wanted.values() for text in texts]
    linked = {canonicalize_name(each.name) for each in requirements if each.url}
    fixed = {name: pin for name, pin in uv.pins(base).items() if name not in linked}
    excluded = {*uv.TORCH_FAMILY, *catalog.defaults().never_loaded} - linked
    if ctx.store.bundle:  # it holds a linked wheel among all the others
        for each in filter(lambda each: each.url, requirements):
            each.url = None
    rules = uv.Rules(
        excluded=sorted(excluded),
        constraints=[f"{name}=={pin.version}" for name, pin in fixed.items()],
        own=own,
    )
    tested = uv.pins(catalog.extras_lock().read_text(encoding="utf-8")) | uv.pins(preferred)
    kept = "".join(pin.text for pin in tested.values() if not pin.url)
    texts = [str(each) for each in requirements if canonicalize_name(each.name) not in excluded]
    found = uv.resolve(ctx, texts, python, runtime.uv_platform(platform), kept, rules)
    return "".join(pin.text for name, pin in uv.pins(found).items() if name not in fixed)
