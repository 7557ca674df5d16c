"""The runtime lock of a wheel, and what is installed from it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_forge.context import Context
from vllm_forge.envs import uv
from vllm_forge.envs.python import Python
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Target


@dataclass(frozen=True)
class Torch:
    root: Path
    version: str
    flavour: Literal["cpu", "cuda"]


def platform(target: Target) -> str:
    """uv's name for the oldest system that the lock has to install on."""
    return f"{target.arch}-manylinux_{target.lock_glibc.replace('.', '_')}"


def lock(
    ctx: Context, requirements: Sequence[str], python: Python, target: Target, release: str
) -> str:
    tested = catalog.runtime_lock(release, target.arch)
    preferred = tested.read_text(encoding="utf-8") if tested.exists() else ""
    inputs = [sorted(requirements), python.version, platform(target), preferred]

    def make(folder: Path) -> None:
        text = uv.resolve(ctx, requirements, python, platform(target), preferred)
        (folder / "requirements.lock").write_text(text, encoding="utf-8")

    folder = ctx.store.entry("locks", [*inputs, uv.torch_index(ctx)], make)
    return (folder / "requirements.lock").read_text(encoding="utf-8")


def torch_for_build(ctx: Context, python: Python, runtime_lock: str) -> Torch:
    """The lock's torch alone. The build reads its headers and libraries, and never imports it."""
    pin = uv.pins(runtime_lock)["torch"]

    def make(folder: Path) -> None:
        label = f"torch {pin.version}"
        uv.install_lock(ctx, python.executable, pin.text, label, options=["--target", folder])

    root = ctx.store.entry("torch", [pin.text, python.version.rpartition(".")[0]], make) / "torch"
    is_cuda = re.search(
        r"^cuda\b.*= *['\"]", (root / "version.py").read_text("utf-8"), re.MULTILINE
    )
    return Torch(root, pin.version, "cuda" if is_cuda else "cpu")
