"""The Request: what the user asked for, checked against the matrix before any work."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_forge.errors import HostError, RequestError, invalid_choice
from vllm_forge.host.cpu import Host
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Release, Target, Variant
from vllm_forge.settings import Settings


@dataclass(frozen=True)
class Request:
    target: Target
    release: Release
    variants: tuple[Variant, ...]
    patches: tuple[Path, ...]
    local_version: str | None
    build_number: int | None


def from_settings(settings: Settings, host: Host) -> Request:
    target = _target(settings.target)
    release = _release(settings.vllm, target)
    if settings.python is not None and settings.python not in release.pythons:
        raise invalid_choice(f"Python for vLLM {release.version}", settings.python, release.pythons)
    return Request(
        target=target,
        release=release,
        patches=tuple(_patch_files(settings.patch)),
        local_version=_local_version(settings.local_version),
        build_number=settings.build_number,
        variants=_variants(settings.isa or "all", target, host),
    )


def _target(name: str | None) -> Target:
    known = catalog.targets()
    if name is None:
        raise RequestError("No target was given.", f"Pass --target with: {', '.join(known)}.")
    if name not in known:
        raise invalid_choice("target", name, known)
    return known[name]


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
        return tuple(variant for variant in target.variants if variant.name == isa)
    runnable = [variant for variant in target.variants if not variant.lacking(host.flags)]
    if not runnable:
        lacking = ", ".join(target.variants[0].lacking(host.flags))
        raise HostError(
            f"--isa native has nothing to build: this CPU lacks {lacking}.",
            "Name the variant of the machine that will run the wheel.",
        )
    return (runnable[-1],)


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
    if label.split(".")[0] in taken:
        raise RequestError(
            f"--local-version {text} would read as a kernel variant.",
            f"Start it with a word other than {', '.join(sorted(taken))}.",
        )
    return label
