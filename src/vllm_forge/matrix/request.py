"""The Request: what the user asked for, checked against the matrix before any work."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_forge.errors import HostError, RequestError, invalid_choice
from vllm_forge.host.cpu import Host
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import ONEDNN_LABELS, OneDnn, Release, Target, Variant
from vllm_forge.settings import Settings

_NAME_THE_VARIANT = "Name the variant of the machine that will run the wheel."


@dataclass(frozen=True)
class Request:
    target: Target
    """With the `lock_glibc` that --glibc asks for."""
    release: Release
    variants: tuple[Variant, ...]
    onednn: OneDnn | None
    """None if it depends on what this machine can fetch."""
    deps: dict[str, Path]
    patches: tuple[Path, ...]
    local_version: str | None
    build_number: int | None


def from_settings(settings: Settings, host: Host) -> Request:
    target = for_glibc(_target(settings.target), settings.glibc)
    release = _release(settings.vllm, target)
    if settings.python is not None and settings.python not in release.pythons:
        raise invalid_choice(f"Python for vLLM {release.version}", settings.python, release.pythons)
    deps = _deps(settings.dep, target, release)
    return Request(
        target=target,
        release=release,
        onednn=_onednn(settings.onednn, target, bool(deps)),
        deps=deps,
        patches=tuple(_patch_files(settings.patch)),
        local_version=_local_version(settings.local_version),
        build_number=settings.build_number,
        variants=_variants(settings.isa or target.isa_choices[0], target, host),
    )


def _target(name: str | None) -> Target:
    known = catalog.targets()
    if name is None:
        raise RequestError("No target was given.", f"Pass --target with: {', '.join(known)}.")
    if name not in known:
        raise invalid_choice("target", name, known)
    return known[name]


def for_glibc(target: Target, glibc: str | None) -> Target:
    """A lock for one glibc installs on every later one, so two locks serve all hosts."""
    if glibc is None:
        return target
    if not re.fullmatch(r"2\.[0-9]{1,3}", glibc) or Version(glibc) < Version(target.glibc):
        raise RequestError(
            f"{glibc!r} is not a glibc that {target.name} supports.",
            f"Give {target.glibc} or a later one, as `ldd --version` prints it.",
        )
    if Version(glibc) >= Version(target.lock_glibc):
        return target
    return target.model_copy(update={"lock_glibc": target.glibc})


def _release(text: str | None, target: Target) -> Release:
    listed = catalog.releases(target)
    if text is None:
        return listed[-1]
    advice = f"Choose from: {', '.join(release.version for release in listed)}."
    try:
        version = Version(text)
    except InvalidVersion as error:
        raise RequestError(f"{text!r} is not a release number.", advice) from error
    for release in listed:
        if Version(release.version) == version:
            return release
    defaults = catalog.defaults()
    if version < Version(defaults.oldest_release):
        raise RequestError(f"vLLM {version} is too old. {defaults.why_not_older}", advice)
    raise RequestError(f"vLLM {version} is not listed for {target.name}.", advice)


def _variants(isa: str, target: Target, host: Host) -> tuple[Variant, ...]:
    if isa not in target.isa_choices:
        raise invalid_choice(f"ISA for {target.name}", isa, target.isa_choices)
    if isa == "all":
        return target.variants
    if isa != "native":
        return tuple(v for v in target.variants if isa in (v.name, *v.aliases))
    if host.arch != target.arch:
        raise HostError(
            f"--isa native has nothing to build: this CPU is {host.arch}, not {target.arch}.",
            _NAME_THE_VARIANT,
        )
    runnable = [variant for variant in target.variants if not variant.lacking(host.flags)]
    if not runnable:
        lacking = ", ".join(target.variants[0].lacking(host.flags))
        raise HostError(
            f"--isa native has nothing to build: this CPU lacks {lacking}.",
            _NAME_THE_VARIANT,
        )
    return (runnable[-1],)


def _onednn(text: str, target: Target, supplied: bool) -> OneDnn | None:
    named = next((choice for choice in target.onednn if choice == text), None)
    if text != "auto" and not named:
        raise invalid_choice(f"--onednn for {target.name}", text, ("auto", *target.onednn))
    if supplied and named not in (None, "source"):
        raise RequestError(f"--onednn {text} has no use for --dep.", "Leave one of them out.")
    if supplied:
        return "source"
    return named or (target.onednn[0] if len(target.onednn) == 1 else None)


def _deps(texts: tuple[str, ...], target: Target, release: Release) -> dict[str, Path]:
    known, found = release.targets[target.name].deps, {}
    for text in texts:
        name, _, given = text.partition("=")
        if not known:
            raise RequestError(f"{target.name} builds no library from source.", "Leave out --dep.")
        if name not in known or not given:
            raise invalid_choice("--dep", text, (f"{name}=PATH" for name in known))
        if name in found:
            raise RequestError(f"--dep {name} is given twice.", "Keep one.")
        found[name] = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111
        if not found[name].exists():
            raise RequestError(f"There is nothing at {found[name]}.", f"Check --dep {name}.")
    return found


def _patch_files(paths: tuple[Path, ...]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            found = sorted(file for file in path.iterdir() if file.suffix in (".patch", ".diff"))
            if not found:
                raise RequestError(f"{path} holds no .patch or .diff file.", "Check --patch.")
            yield from found
        elif path.is_file():
            yield path
        else:
            raise RequestError(f"There is no patch at {path}.", "Check --patch.")


def _local_version(text: str | None) -> str | None:
    if text is None:
        return None
    if not re.fullmatch(r"[A-Za-z0-9]{1,40}([._-][A-Za-z0-9]{1,40}){0,7}", text):
        raise RequestError(
            f"{text!r} cannot be part of a version.",
            "Use letters and digits with dots between them, such as acme.3.",
        )
    label = Version(f"0+{text}").local or ""
    taken = {variant.label for target in catalog.targets().values() for variant in target.variants}
    taken.update(ONEDNN_LABELS.values())
    if label.split(".")[0] in taken:
        raise RequestError(
            f"--local-version {text} would read as one of our own labels.",
            f"Start it with a word other than {', '.join(sorted(taken))}.",
        )
    return label
