"""What the user asked for, checked against the matrix before any work."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_forge.backends.cpu import recipe, schema
from vllm_forge.backends.cpu.schema import ONEDNN_LABELS, CpuRelease, CpuTarget, Variant
from vllm_forge.errors import HostError, RequestError, invalid_choice
from vllm_forge.host.cpu import Host
from vllm_forge.matrix import options
from vllm_forge.matrix.schema import Platform
from vllm_forge.settings import Settings
from vllm_forge.wheels.manifest import OneDnn

MAIN = "main"
_NAME_THE_VARIANT = "Name the variant of the machine that will run the wheel."


@dataclass(frozen=True)
class CpuRequest:
    target: CpuTarget
    platform: Platform
    """With the `lock_glibc` that --glibc asks for."""
    release: CpuRelease
    """The listed release that is nearest to `vllm`."""
    vllm: Version | None
    source: str | None
    variants: tuple[Variant, ...]
    onednn: OneDnn | None
    """None if it depends on what this machine can fetch."""
    deps: dict[str, Path]
    patches: tuple[Path, ...]
    local_version: str | None
    build_number: int | None
    tuning: str = "auto"
    is_native: bool = False
    """Whether the variant was chosen by this host's CPU."""
    commit: str | None = None
    """For a development version, the label that names its commit. MAIN until that is known."""


def from_settings(settings: Settings, host: Host) -> CpuRequest:
    target = schema.targets()[settings.target or ""]
    if settings.arch not in (None, *target.arches):
        raise invalid_choice(f"architecture for {target.name}", settings.arch, target.arches)
    labels = {
        *ONEDNN_LABELS.values(),
        *(v.label for t in schema.targets().values() for v in t.variants),
    }
    vllm, commit = _version(settings, target)
    release = nearest_release(vllm, target) if vllm else schema.releases(target)[-1]
    if settings.python is not None and settings.python not in release.pythons:
        # The release of a source is not known yet, and an unlisted one only borrows this recipe.
        named = vllm or (None if settings.source else release.version)
        raise _wrong_python(settings.python, f"vLLM {named}" if named else "your source", release)
    deps = options.deps(settings.dep, target.name, release.targets[target.name].deps)
    return CpuRequest(
        target=target,
        platform=for_glibc(target, settings.glibc),
        release=release,
        vllm=vllm,
        commit=commit,
        source=settings.source,
        onednn=_onednn(settings.onednn, target, bool(deps)),
        deps=deps,
        patches=tuple(options.patch_files(settings.patch)),
        local_version=options.local_version(settings.local_version, labels),
        build_number=settings.build_number,
        tuning=settings.tuning,
        is_native=settings.isa == "native",
        variants=_variants(settings.isa or target.isa_choices[0], target, host),
    )


def _wrong_python(python: str, what: str, release: CpuRelease) -> RequestError:
    oldest = release.pythons[0]
    if re.fullmatch(r"[23]\.[0-9]{1,2}", python) and Version(python) < Version(oldest):
        return RequestError(
            f"We cannot build {what} for Python {python}: our CPU wheels are "
            f"cp{oldest.replace('.', '')}-abi3, so they need Python {oldest} or later.",
            f"Choose from: {', '.join(release.pythons)}.",
        )
    return invalid_choice(f"Python for our CPU wheels of {what}", python, release.pythons)


def for_glibc(target: CpuTarget, glibc: str | None) -> Platform:
    """A lock for one glibc installs on every later one, so two locks serve all hosts."""
    usual = target.platform
    if glibc is None:
        return usual
    if options.glibc(glibc, target.name, usual.glibc) < Version(usual.lock_glibc):
        return usual.with_lock_for(usual.glibc)
    return usual


def _version(settings: Settings, target: CpuTarget) -> tuple[Version | None, str | None]:
    if settings.vllm == MAIN and settings.source:
        raise RequestError("--vllm main is a source of its own.", "Leave out --vllm or --source.")
    if settings.vllm in (None, MAIN):
        return None, settings.vllm
    try:
        version = Version(settings.vllm)
    except InvalidVersion as error:
        raise RequestError(
            f"{settings.vllm!r} is not a release number.", _choices(target)
        ) from error
    named = (
        re.search(r"\bg([0-9a-f]{7,40})\b", version.local or "") if version.is_devrelease else None
    )
    if version.is_devrelease and not settings.source:
        source = f"{settings.vllm_repository}@{named[1] if named else 'COMMIT'}"
        raise RequestError(
            f"{version} is a development version, and no index has its source.",
            f"For the newest commit, use --vllm main. For that version, add --source {source}",
        )
    return Version(version.public), named[0] if named else None


def _choices(target: CpuTarget) -> str:
    listed = ", ".join(release.version for release in schema.releases(target))
    return f"Choose from: {listed}; any release from {recipe.load().oldest_release} on; or main."


def nearest_release(version: Version, target: CpuTarget) -> CpuRelease:
    """The listed release itself, or else the last one before it, or else the first."""
    defaults, listed, base = recipe.load(), schema.releases(target), version.base_version
    if Version(base) < Version(defaults.oldest_release):
        raise RequestError(f"vLLM {version} is too old. {defaults.why_not_older}", _choices(target))
    return [listed[0], *(each for each in listed if Version(each.version) <= Version(base))][-1]


def _variants(isa: str, target: CpuTarget, host: Host) -> tuple[Variant, ...]:
    if isa not in target.isa_choices:
        raise invalid_choice(f"ISA for {target.name}", isa, target.isa_choices)
    if isa == "all":
        return target.variants
    if isa != "native":
        return tuple(v for v in target.variants if isa in (v.name, *v.aliases))
    if host.arch not in target.arches:
        raise HostError(
            f"--isa native has nothing to build: this CPU is {host.arch}, not {target.arches[0]}.",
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


def _onednn(text: str, target: CpuTarget, supplied: bool) -> OneDnn | None:
    named = next((choice for choice in target.onednn if choice == text), None)
    if text != "auto" and not named:
        raise invalid_choice(f"--onednn for {target.name}", text, ("auto", *target.onednn))
    if supplied and named not in (None, "source"):
        raise RequestError(f"--onednn {text} has no use for --dep.", "Leave one of them out.")
    if supplied:
        return "source"
    return named or (target.onednn[0] if len(target.onednn) == 1 else None)
