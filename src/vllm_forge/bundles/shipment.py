"""What a build of one target takes from the network, for a machine of a given architecture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_forge.envs import python
from vllm_forge.envs.extras import Extras
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.matrix.schema import CondaLock, Platform
from vllm_forge.sources import deps


@dataclass(frozen=True)
class Shipment:
    arch: str
    """Of the machine that builds."""
    platform: Platform
    """The architecture and glibc that the lock is for."""
    python: python.Python
    lock: str
    conda: list[CondaLock]
    archives: list[Path]
    deps: list[deps.Dep]
    """Those that come from their pins."""
    fixed_options: Mapping[str, Sequence[str]]
    """Options that the other machine must not choose anew."""
    extras: Extras = field(default_factory=dict)
    """Those that its result offers."""
    own: Sequence[OwnWheel] = ()
    not_included: Sequence[str] = ()
    further_locks: Sequence[str] = ()
    """Of what the checks install beside the packages of `lock`."""
