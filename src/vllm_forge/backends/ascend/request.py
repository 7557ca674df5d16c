"""The request for an Ascend target, checked against the matrix before any work."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_forge.backends.ascend import recipe, schema
from vllm_forge.backends.ascend.releases import stacks
from vllm_forge.backends.ascend.schema import Ascend, AscendTarget, Stack
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.host.cpu import Host
from vllm_forge.matrix import options
from vllm_forge.settings import Settings

OLDEST_GLIBC = "2.28"
"""That of torch's wheels."""


@dataclass(frozen=True)
class AscendRequest:
    target: AscendTarget
    arch: str
    plugin: Ascend | Version | str | None
    """A listed stack, another release, or the user's own source. None until one is picked."""
    vllm: Version | None
    cann: str | None
    glibc: Version | None
    python: str | None
    patches: tuple[Path, ...]
    plugin_patches: tuple[Path, ...]
    local_version: str | None
    build_number: int | None
    has_plugin_pulls: bool = False

    @property
    def patches_plugin(self) -> bool:
        return bool(self.plugin_patches) or self.has_plugin_pulls

    @property
    def changes_plugin(self) -> bool:
        return isinstance(self.plugin, str) or self.patches_plugin


def from_settings(settings: Settings, host: Host) -> AscendRequest:
    target = schema.targets()[settings.target or ""]
    if (arch := settings.arch or host.arch) not in target.arches:
        raise invalid_choice(f"architecture for {target.name}", arch, target.arches)
    if settings.vllm == "main" or "dev" in (settings.vllm or ""):
        raise RequestError(
            "The Ascend plugin is made for one release of vLLM, and not for a development version.",
            f"For the newest plugin and its vLLM, use --plugin {settings.plugin_repository}@main",
        )
    vllm = _release("vLLM", settings.vllm) if settings.vllm else None
    cann, _ = cann_option(settings)
    label = options.local_version(settings.local_version)
    if label and "cpu" in label:
        raise RequestError(
            f"vLLM would act as a CPU build, because its version would contain {label}.",
            "Choose a --local-version without the letters `cpu`.",
        )
    return AscendRequest(
        target=target,
        arch=arch,
        plugin=_plugin(settings.plugin) if settings.plugin else None,
        vllm=vllm,
        cann=cann,
        glibc=options.glibc(settings.glibc, target.name, OLDEST_GLIBC) if settings.glibc else None,
        python=settings.python,
        patches=tuple(options.patch_files(settings.patch)),
        plugin_patches=tuple(options.patch_files(settings.plugin_patch, "--plugin-patch")),
        local_version=label,
        build_number=settings.build_number,
        has_plugin_pulls=bool(settings.plugin_pr),
    )


def cann_option(settings: Settings) -> tuple[str | None, Path | None]:
    """--cann as a version, or else as a folder."""
    if (text := settings.cann) is None:
        return None, None
    if re.fullmatch(r"\d+\.\d+[\w.-]*", text, re.ASCII):
        return (f"{text}.0" if text.count(".") == 1 else text), None
    if not (folder := options.user_path(text)).is_dir():
        raise RequestError(
            f"{text!r} is neither a CANN version nor a folder.",
            "Give --cann a version such as 9.1.0, or the folder that holds CANN's set_env.sh.",
        )
    return None, folder


def _release(project: str, text: str) -> Version:
    try:
        version = Version(text)
    except InvalidVersion as error:
        raise RequestError(f"{text!r} is not a release number.", stacks.advice(None)) from error
    refuse_if_too_old(project, version)
    return version


def refuse_if_too_old(project: str, version: Version) -> None:
    defaults = recipe.load()
    if Version(version.base_version) < Version(defaults.oldest_release):
        raise RequestError(
            f"{project} {version} is too old for Ascend. {defaults.why_not_older}",
            stacks.advice(None),
        )


def _plugin(text: str) -> Ascend | Version | str:
    if not re.fullmatch(r"v?\d+(\.\d+)+((rc|\.post)\d+)*", text):
        if ":" not in text and not options.user_path(text).exists():
            raise RequestError(
                f"{text!r} is neither a release of vllm-ascend nor a path.",
                "Give --plugin a version such as 0.23.0.post1, a folder, an archive or a git URL.",
            )
        return text
    version = _release("vllm-ascend", text)
    return next((s for s in schema.stacks() if Version(s.stack.plugin) == version), version)


def match(request: AscendRequest, stack: Stack) -> None:
    """Refuse what does not go with the plugin."""
    plugin, cann, python = f"vllm-ascend {stack.plugin}", request.cann, request.python
    if not request.target.takes(stack.plugin):
        raise RequestError(
            f"{plugin} does not support {request.target.name}. "
            f"Only {request.target.oldest_plugin} and later do.",
            stacks.advice(None),
        )
    if request.vllm and request.vllm != Version(stack.vllm):
        raise RequestError(
            f"{plugin} is for vLLM {stack.vllm}, not {request.vllm}.",
            stacks.other_stack(request.vllm),
        )
    if cann and not stacks.cann_fits(cann, stack.cann):
        raise RequestError(
            f"{plugin} needs CANN {stack.cann}, not {cann}.",
            stacks.advice_for_cann(cann, request.target),
        )
    if python and python not in stack.pythons:
        raise RequestError(
            f"{plugin} runs on Python {', '.join(stack.pythons)}, not {python}.",
            stacks.advice(stack.vllm, lambda other: python in other.stack.pythons),
        )
