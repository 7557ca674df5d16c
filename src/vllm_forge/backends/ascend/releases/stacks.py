"""Which versions of the Ascend stack go together, and what to say of those that do not."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import Version

from vllm_forge.backends.ascend import recipe, schema
from vllm_forge.backends.ascend.schema import Ascend, AscendTarget, Stack


@dataclass(frozen=True)
class Known:
    """A plugin release of which we know, without its source, what it is for."""

    plugin: str
    vllm: str
    cann: str
    listed: Ascend | None = None

    @property
    def option(self) -> tuple[str, str]:
        """The option of `build` that chooses it, and its value."""
        return ("vllm", self.vllm) if self.listed else ("plugin", self.plugin)


def known() -> list[Known]:
    """The best first: stable before candidates, then for a newer vLLM, then listed."""
    found = {name: Known(name, row.vllm, row.cann) for name, row in recipe.load().releases.items()}
    for each in schema.stacks():
        found[each.stack.plugin] = Known(each.stack.plugin, each.stack.vllm, each.stack.cann, each)

    def rank(each: Known) -> tuple[bool, Version, bool, Version]:
        plugin = Version(each.plugin)
        return not plugin.is_prerelease, Version(each.vllm), bool(each.listed), plugin

    return sorted(found.values(), key=rank, reverse=True)


def default() -> Ascend:
    return next(each.listed for each in known() if each.listed)


def cann_numbers(text: str) -> tuple[int, ...]:
    """The leading numbers of 9.1.0, 8.3.RC1 or 9.0.0-beta.2."""
    found = re.match(r"\d{1,9}(\.\d{1,9}){0,2}", text, re.ASCII)
    return tuple(map(int, found[0].split("."))) if found else ()


def cann_fits(found: str, wanted: str) -> bool:
    """The wanted release, or a later correction of it."""
    have, need = cann_numbers(found), cann_numbers(wanted)
    return have[:2] == need[:2] and have >= need


def _for_chip(target: AscendTarget | None) -> list[Known]:
    return [each for each in known() if not target or target.takes(each.plugin)]


def fitting(cann: str, target: AscendTarget | None) -> list[Known]:
    return [each for each in _for_chip(target) if cann_fits(cann, each.cann)]


def near_miss(cann: str, target: AscendTarget | None) -> Known | None:
    """The best release for the next correction of that CANN."""
    later = [e for e in _for_chip(target) if cann_numbers(e.cann)[:2] == cann_numbers(cann)[:2]]
    return min(later, key=lambda each: cann_numbers(each.cann), default=None)


def nearest(vllm: str | None, fits: Callable[[Ascend], bool] = lambda _: True) -> Ascend:
    """The newest listed stack that is no newer than `vllm`, of those that fit if any does."""
    listed = list(filter(fits, schema.stacks())) or schema.stacks()
    if vllm is None or Version(vllm) < Version(recipe.load().oldest_release):
        return default() if default() in listed else listed[-1]
    return [listed[0], *(s for s in listed if Version(s.stack.vllm) <= Version(vllm))][-1]


def describe(stack: Stack) -> str:
    return (
        f"vLLM {stack.vllm}, vllm-ascend {stack.plugin}, torch {stack.torch}, "
        f"torch-npu {stack.torch_npu}, CANN {stack.cann} and "
        f"Python {stack.pythons[0]} to {stack.pythons[-1]}"
    )


def advice(vllm: str | None, fits: Callable[[Ascend], bool] = lambda _: True) -> str:
    found = nearest(vllm, fits)
    return (
        f"The nearest valid set is `--vllm {found.stack.vllm}`: {describe(found.stack)}, "
        f"for glibc {found.glibc} or later."
    )


def other_stack(vllm: Version) -> str:
    return f"{advice(vllm.base_version)} --plugin takes any other release of the plugin."


def advice_for_cann(cann: str, target: AscendTarget | None) -> str:
    if found := sorted(fitting(cann, target), key=lambda each: not each.listed):
        return "`--{} {}` is for that CANN.".format(*found[0].option)
    if near := near_miss(cann, target):
        choice = "`--{} {}`".format(*near.option)
        return f"The nearest is {choice}. It needs CANN {near.cann}, a later correction of {cann}."
    return advice(None)
