"""The runtime lock of a wheel, and what is installed from it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_forge import process
from vllm_forge.context import Context
from vllm_forge.envs import own_packages, uv
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.envs.python import Python
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Platform, Release


@dataclass(frozen=True)
class Torch:
    root: Path
    version: str
    flavour: Literal["cpu", "cuda"]


def uv_platform(platform: Platform) -> str:
    """uv's name for the oldest system that the lock has to install on."""
    return f"{platform.arch}-manylinux_{platform.lock_glibc.replace('.', '_')}"


def tested_pins(ctx: Context, listed: Path | None) -> str:
    """The lock whose pins a new one keeps: the bundle's, or else the listed one if there is one."""
    if ctx.store.bundle or ctx.preferred_lock:
        return ctx.store.bundle.lock if ctx.store.bundle else ctx.preferred_lock
    return listed.read_text(encoding="utf-8") if listed and listed.exists() else ""


def lock(
    ctx: Context,
    wanted: Sequence[str],
    python: Python,
    platform: Platform,
    release: Release,
    tested: Path | None,
    own: OwnWheel,
) -> str:
    """`wanted`, without what a CPU never loads, or `release` lists as too new for the glibc."""
    too_new = release.too_new_for(platform.lock_glibc)
    requirements = [t for t in wanted if canonicalize_name(Requirement(t).name) not in too_new]
    preferred = tested_pins(ctx, tested)
    rules = uv.Rules(excluded=catalog.defaults().never_loaded, own=[own])
    inputs = [sorted(requirements), python.version, uv_platform(platform), preferred, rules]

    def make(folder: Path) -> None:
        text = uv.resolve(ctx, requirements, python, uv_platform(platform), preferred, rules)
        (folder / "requirements.lock").write_text(text, encoding="utf-8")

    folder = ctx.store.entry("locks", [*inputs, uv.torch_index(ctx)], make)
    plain = (folder / "requirements.lock").read_text(encoding="utf-8")
    return own_packages.amend(ctx, plain, requirements, python, uv_platform(platform), rules)


def dependencies(ctx: Context, python: Python, platform: Platform, runtime_lock: str) -> uv.Venv:
    label = f"vLLM's {len(uv.pins(runtime_lock))} dependencies"
    options = ["--python-platform", uv_platform(platform)]
    if ctx.host.arch != platform.arch:  # many times quicker here than under emulation
        options.append("--compile-bytecode")
    return uv.locked_venv(ctx, python, runtime_lock, label, options)


def torch_for_build(ctx: Context, python: Python, platform: Platform, runtime_lock: str) -> Torch:
    """The lock's torch alone. The build reads its headers and libraries, and never imports it."""
    pin = uv.pins(runtime_lock)["torch"]

    def make(folder: Path) -> None:
        label = f"torch {pin.version}"
        options: process.Argv = ["--target", folder, "--python-platform", uv_platform(platform)]
        uv.install_intact(ctx, python.executable, folder, pin.text, label, options)

    root = ctx.store.entry("torch", [pin.text, python.minor, platform.arch], make) / "torch"
    is_cuda = re.search(
        r"^cuda\b.*= *['\"]", (root / "version.py").read_text("utf-8"), re.MULTILINE
    )
    return Torch(root, pin.version, "cuda" if is_cuda else "cpu")
