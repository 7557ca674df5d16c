"""The settings with which a model runs best on a machine, and the memory that it then takes."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.host.resources import GIB, MIB
from vllm_forge.models.config import BYTES
from vllm_forge.models.machine import Machine
from vllm_forge.models.model import Layout, Model
from vllm_forge.models.placement import Placement, Workers, place, thread_limit

# Fitted to vLLM 0.36.0 on x86. benchmarks/serve.py compares what they give with its use.
_FRONT_END = 1600 * MIB
"""The API server and the engine: Python and torch, twice."""
_WORKER = 800 * MIB
_COMPILING = 400 * MIB
_BATCH_TOKENS = 2048
"""What vLLM puts through the model at once."""

_SPARE = {False: 0.1, True: 0.05}
"""The share of the free memory that is left alone, by whether it is a device's."""
_USERS = 8
"""By default, the cache is for this many at once, if half of the remaining memory holds them."""
_USEFUL_CONTEXT = 4096
"""Also the tokens that the cache holds for each user."""
_WORTH_SPLITTING = 4 * GIB
"""Below these weights, the workers would spend longer on talking than they save."""


@dataclass(frozen=True)
class Overrides:
    """What the user has settled."""

    dtype: str | None = None
    context: int | None = None
    workers: int | None = None
    """Those that share each layer."""
    kv_cache_bytes: int | None = None
    """Of one worker."""
    stages: int = 1
    replicas: int = 1
    compiles: bool = False
    threads: int | None = None
    """Of all workers together."""
    quantize: str | None = None
    users: int | None = None

    def placed(self, machine: Machine, sharing: int) -> Placement:
        return place(machine, Workers(sharing, self.stages, self.replicas), self.threads)


@dataclass(frozen=True)
class Fit:
    dtype: str
    weights_bytes: int
    kv_bytes_per_token: int
    max_context: int
    """The longest that fits and that the model allows; 0 if the weights alone are too much."""
    context: int
    kv_cache_bytes: int
    """Of all workers together."""
    users: int | None
    """How many the cache holds at once; None if the model keeps nothing."""
    tokens_per_user: int
    peak_bytes: int
    free_bytes: int
    placement: Placement
    tensor_parallel_size: int
    fits: bool
    device_share: float | None = None
    """Of each device's whole memory, what vLLM may take."""

    def describe(self) -> dict[str, Any]:
        keys = asdict(self)
        placed, _ = keys.pop("placement"), keys.pop("device_share")
        threads = placed["threads"] * len(placed["nodes"])
        return keys | {"nodes": placed["nodes"], "threads": threads or None}


def ranked(usable: Sequence[str], stored: str, machine: Machine) -> list[str]:
    """The fastest first. Unless a machine widens 16 bits at no cost, reading 32 is faster."""
    halves = [d for d in dict.fromkeys([stored, "bfloat16", "float16"]) if d != "float32"]
    order = [*(d for d in halves if d in machine.native), "float32", *halves]
    if stored in machine.widened:  # weights that were saved in 32 bits keep their precision
        order.insert(0, stored)
    return [dtype for dtype in dict.fromkeys(order) if dtype in usable]


def _splits(model: Model, machine: Machine, overrides: Overrides, dtype: str) -> list[int]:
    """Numbers of workers, the best first. Each takes an equal share of the heads."""
    layout, groups = model.layout, overrides.stages * overrides.replicas
    most = len(machine.nodes)
    if not machine.has_own_memory:  # vLLM's sums in shared memory take at most eight workers
        most = min(most, 8 * groups, thread_limit(machine, overrides.threads) or most)
    counts = [
        count
        for count in (1, 2, 4, 8, 16)
        if count <= max(1, most // groups)
        and layout.heads % count == 0
        and (layout.kv_heads % count == 0 or count % layout.kv_heads == 0)
        and not model.splits_a_group(count)
    ]
    if model.weights.bytes_in(dtype) < _WORTH_SPLITTING:
        return counts
    return sorted(counts, key=lambda count: -count * overrides.placed(machine, count).threads)


def _fixed(model: Model, machine: Machine, overrides: Overrides, dtype: str, count: int) -> int:
    """The memory that does not depend on the context, with `count` workers in all."""
    each = model.weights.bytes_in(dtype) + _BATCH_TOKENS * model.layout.widest * BYTES[dtype]
    if machine.has_own_memory:
        return overrides.replicas * each + count * (_WORKER + _COMPILING)
    if dtype not in machine.widened:  # oneDNN keeps its own copy of the output matrix
        each += model.layout.tied * BYTES[dtype]
    return (
        overrides.replicas * each + count * (_WORKER + _COMPILING * overrides.compiles) + _FRONT_END
    )


@dataclass(frozen=True)
class _Costs:
    """In bytes."""

    kv: int
    cached: int
    """For each token: its KV, and its share of any saved states."""
    passing: int
    """For each token of a prompt that goes through the model whole."""
    state: int
    """For each request."""
    block: int
    mask: int
    """For each pair of tokens."""

    @classmethod
    def of(cls, layout: Layout, dtype: str, workers: int, mask: int) -> _Costs:
        size = BYTES[dtype]
        # With fewer KV heads than workers, each worker keeps a copy of one.
        kv = layout.kv_values * (layout.kv_value_bytes or size) * max(1, workers // layout.kv_heads)
        passing = 0 if layout.chunked else layout.widest * size
        cached = kv + layout.growing_values * size
        return cls(kv, cached, passing, layout.state_values * size, layout.block, mask)

    def request(self, context: int) -> int:
        return (-(-context // self.block) + 1) * self.block * self.cached + self.state

    def long_prompt(self, context: int) -> int:
        return max(0, context - _BATCH_TOKENS) * self.passing + context**2 * self.mask


def _lay_out(model: Model, machine: Machine, overrides: Overrides, dtype: str, workers: int) -> Fit:
    replicas, count = overrides.replicas, workers * overrides.stages * overrides.replicas
    placed = overrides.placed(machine, workers)
    costs = _Costs.of(model.layout, dtype, workers, machine.mask_bytes * count // replicas)
    free = min(machine.free, min(node.free for node in placed.nodes) * len(placed.nodes))
    fixed = _fixed(model, machine, overrides, dtype, count)
    room = (int(free * (1 - _SPARE[machine.has_own_memory])) - fixed) // replicas
    # The layer that is being quantised is gone again before the cache is made.
    loading = model.weights.loading * BYTES[dtype] * overrides.stages
    if loading > room:
        room -= loading
    asked = overrides.kv_cache_bytes and overrides.kv_cache_bytes * count // replicas

    def is_too_long(context: int) -> bool:
        left = (room - costs.long_prompt(context)) * machine.cache_share
        return costs.request(context) > min(left, asked or left)

    longest = bisect(range(1, model.layout.max_context + 1), False, key=is_too_long)
    context = overrides.context or longest
    room, one = room - costs.long_prompt(context), costs.request(context)
    tokens = min(context, _USEFUL_CONTEXT)
    each = costs.request(tokens)
    least = max(one, 0 if asked else -(-(overrides.users or 0) // replicas) * each)
    cache = asked or max(least, 0 if overrides.users else min(_USERS * each, room // 2))
    if machine.has_own_memory and not asked:
        cache = max(0, int(room * machine.cache_share))
    taken = (fixed + replicas * room) / count
    has_shared_memory = placed.shared_memory <= machine.shared_memory
    return Fit(
        dtype=dtype,
        weights_bytes=model.weights.bytes_in(dtype),
        kv_bytes_per_token=costs.kv,
        max_context=longest,
        context=context,
        kv_cache_bytes=replicas * cache,
        users=replicas * (cache // each) if each else None,
        tokens_per_user=tokens,
        peak_bytes=fixed + replicas * max(loading, max(least, cache) + costs.long_prompt(context)),
        free_bytes=free,
        placement=placed,
        tensor_parallel_size=workers,
        fits=context > 0 and least <= cache <= room and has_shared_memory,
        device_share=round(taken / machine.device_memory, 3) if machine.device_memory else None,
    )


def choose(
    model: Model, machine: Machine, usable: Sequence[str], overrides: Overrides = Overrides()
) -> Fit:
    """The fastest of the `usable` dtypes that leaves a useful context; or else the closest."""
    if overrides.dtype and overrides.dtype not in machine.works:
        raise invalid_choice(f"dtype for {machine.name}", overrides.dtype, machine.works)
    cores = sum(len(node.cores) for node in machine.nodes)
    least = (overrides.workers or 1) * overrides.stages * overrides.replicas
    if overrides.threads and not least <= overrides.threads <= cores:
        raise RequestError(
            f"--threads is {overrides.threads}, for {least} workers on {cores} physical cores.",
            "Give each worker at least one thread, and no core more than one."
            if cores
            else f"Leave it out: it does not apply to {machine.name}.",
        )
    dtypes = [overrides.dtype] if overrides.dtype else ranked(usable, model.dtype, machine)
    tried = [
        _lay_out(model, machine, overrides, dtype, workers)
        for dtype in dtypes
        for workers in (
            [overrides.workers] if overrides.workers else _splits(model, machine, overrides, dtype)
        )
    ]
    useful = overrides.context or min(model.layout.max_context, _USEFUL_CONTEXT)
    good = (fit for fit in tried if fit.fits and fit.context >= useful)
    possible = [f for f in tried if f.placement.shared_memory <= machine.shared_memory] or tried
    closest = max(possible, key=lambda fit: (fit.max_context, fit.free_bytes - fit.peak_bytes))
    return next(good, closest)
