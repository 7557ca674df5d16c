"""What a model has to fit on: a host's NUMA nodes, or its accelerators."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_forge.host.numa import Node
from vllm_forge.wheels.manifest import Ability, Claims


@dataclass(frozen=True)
class Machine:
    name: str
    """The kernel variant, or the target."""
    has_own_memory: bool
    """Whether the model lives on a device, apart from the host's processes."""
    native: tuple[str, ...]
    """The 16-bit dtypes that it computes in without converting them."""
    works: tuple[str, ...]
    nodes: list[Node]
    """With devices, one for each."""
    free: int
    """Of all nodes together, within a cgroup's limit."""
    abilities: Mapping[str, Ability] = field(default_factory=dict)
    """What its kernels run on this host. Of anything that is not here, we do not know."""
    elsewhere: Mapping[str, str] = field(default_factory=dict)
    """For an ability that it lacks, a sentence that says which other kernels have it."""
    enabled_by: Mapping[str, str] = field(default_factory=dict)
    """For an ability that it lacks, the extra that brings it."""
    widened: tuple[str, ...] = ()
    """The 16-bit dtypes that it converts at no cost, and without a second copy of any weight."""
    quota: float | None = None
    """The cores' worth of time that a cgroup allows."""
    shared_memory: int = 1 << 62
    """What is free in /dev/shm."""
    device_memory: int = 0
    """All that one device has, free or not."""
    cache_share: float = 1
    """How much of a device's remaining memory vLLM gives to the KV cache."""
    mask_bytes: int = 0
    """For each pair of tokens in the context, if attention keeps a mask of that size."""
    claims: Claims | None = None
    """What the maker of a plugin says that it runs."""

    def runs(self, ability: str) -> bool:
        return ability in self.abilities and self.abilities[ability].runs
