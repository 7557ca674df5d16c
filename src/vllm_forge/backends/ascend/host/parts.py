"""What a CANN installation lacks for a chip, and Huawei's own commands that add it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vllm_forge.backends.ascend import recipe, schema
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.releases import stacks
from vllm_forge.backends.ascend.schema import AscendTarget

TOOLKIT, OPS, NNAL = "toolkit", "ops", "nnal"
ALL = (TOOLKIT, OPS, NNAL)


@dataclass(frozen=True)
class Fault:
    part: str
    text: str
    """A clause, such as "it needs NNAL 9.1.0; this host has none"."""


def _ops_fault(found: Cann, target: AscendTarget) -> str | None:
    wanted = f"it needs CANN's ops package for {target.ops_word}"
    if not (ops := found.ops):
        return f"{wanted}; this host has none"
    chips = [
        t.ops_word for t in schema.targets().values() if ops.is_for(t.ops_word, t.kernel_folder)
    ]
    if target.ops_word not in chips and (chips or ops.kernel_folders):
        return f"{wanted}; this host has the one for {', '.join(chips or ops.kernel_folders)}"
    if ops.version and stacks.cann_numbers(ops.version) != stacks.cann_numbers(found.version):
        return f"{wanted} in the toolkit's version, {found.version}; this host has {ops.version}"
    return None


def faults(found: Cann | None, target: AscendTarget, wanted: str) -> Iterator[Fault]:
    """`wanted` is the stack's CANN."""
    if not found or not stacks.cann_fits(found.version, wanted):
        has = found.version if found else "none"
        yield Fault(TOOLKIT, f"it needs CANN {wanted}; this host has {has}")
        return
    if text := _ops_fault(found, target):
        yield Fault(OPS, text)
    if not found.nnal or not stacks.cann_fits(found.nnal, wanted):
        yield Fault(NNAL, f"it needs NNAL {wanted}; this host has {found.nnal or 'none'}")


def commands(
    parts: Iterable[str], found: Cann | None, target: AscendTarget, wanted: str, arch: str
) -> str:
    """Advice. The parts must share a folder, so one that we cannot write means all of them anew."""
    parts = list(parts)
    lines: list[str] = []
    if found and TOOLKIT not in parts and os.access(found.root, os.W_OK):
        version, root = found.version, shlex.quote(str(found.root))
    else:
        version, root, parts = wanted, "$HOME/Ascend", list(ALL)
    for part in parts:
        name = f"{target.ops_word}-{OPS}" if part == OPS else part
        file = shlex.quote(f"Ascend-cann-{name}_{version}_linux-{arch}.run")
        address = shlex.quote(recipe.load().cann_downloads.format(version=version)) + file
        lines += [f"source {root}/cann/set_env.sh"] if part == NNAL else []
        lines.append(f"wget --header='Referer: https://www.hiascend.com/' {address}")
        lines.append(f"bash {file} --install --install-path={root}")
    intro = "Run these commands. They need no root, and each installer asks you about its licence:"
    return "\n  ".join([intro, *lines]) + "\n"
