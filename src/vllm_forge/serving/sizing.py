"""The options that size a server: its dtype, context, workers and KV cache."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass, replace

from vllm_forge.errors import HostError, RequestError
from vllm_forge.host.resources import GIB, MIB, SHARED_MEMORY_ADVICE
from vllm_forge.models import fit, quantize, support
from vllm_forge.models.assessment import Assessment
from vllm_forge.models.config import UnknownShape
from vllm_forge.models.fit import Fit, Overrides
from vllm_forge.models.placement import Placement
from vllm_forge.serving import launch, parsers

_LEAST_CACHE = 64 * MIB
"""For a model that keeps nothing. vLLM takes 0 to mean its default."""
_UNKNOWN_SHARE = 4
"""A model of unknown sizes gets one part in this many of the memory that its weights leave."""


@dataclass(frozen=True)
class Sized:
    options: dict[str, object]
    placement: Placement
    fit: Fit | None = None
    kind: str | None = None


def _more_shared_memory(judged: Assessment, placed: Placement) -> str:
    return (
        f"{len(placed.nodes)} workers need {placed.shared_memory // MIB} MiB in /dev/shm, and "
        f"{judged.machine.shared_memory // MIB} are free."
    )


def _need_shared_memory(judged: Assessment, placed: Placement) -> None:
    if placed.shared_memory > judged.machine.shared_memory:
        raise HostError(_more_shared_memory(judged, placed), SHARED_MEMORY_ADVICE)


def best_fit(judged: Assessment, chosen: Overrides) -> Fit:
    """It warns if only a small /dev/shm stands in the way of a better one."""
    here, usable = judged.machine, judged.support.dtypes
    found = fit.choose(judged.model, here, usable, chosen)
    best = fit.choose(judged.model, replace(here, shared_memory=1 << 62), usable, chosen)
    if best.fits and len(best.placement.nodes) > len(found.placement.nodes):
        why = _more_shared_memory(judged, best.placement)
        judged.ctx.reporter.warn(f"the model gets only a part of this host: {why}")
        judged.ctx.reporter.note(SHARED_MEMORY_ADVICE)
    return found


def fits_with(judged: Assessment, chosen: Overrides, found: Fit) -> list[str]:
    """For a model that does not fit, the values of --quantize with which it would."""
    if found.fits or False in (judged.support.runs, judged.with_quantize.runs):
        return []
    here, usable = judged.machine, judged.with_quantize.dtypes
    return [
        mode
        for mode in quantize.BITS
        if fit.choose(judged.quantized(mode), here, usable, chosen).fits
    ]


def _refuse(judged: Assessment, chosen: Overrides, found: Fit) -> HostError:
    modes = fits_with(judged, chosen, found)
    ways = [f"--quantize {mode}" for mode in modes]
    ways += [f"--context {found.max_context}"] * (0 < found.max_context < found.context)
    ways += ["fewer --users"] * bool(chosen.users and found.max_context)
    formats = support.formats(judged.machine)
    smaller = f" These formats take less memory, and run here: {formats}." if formats else ""
    verdict = {"runs": judged.support.runs, "reason": judged.support.reason}
    return HostError(
        f"{judged.place.name} does not fit: in {found.dtype} it takes {found.peak_bytes / GIB:.1f} "
        f"GiB, {found.weights_bytes / GIB:.1f} of them weights, and "
        f"{found.free_bytes / GIB:.1f} are free, of which some are kept spare.",
        f"Use {' or '.join([*ways, 'a smaller model'])}, or free some memory."
        + ("" if judged.format else smaller),
        report={"fit": found.describe() | verdict | {"fits_with_quantize": modes}},
    )


def _known(judged: Assessment, chosen: Overrides, given: Namespace) -> Sized:
    model = judged.model
    limit = model.layout.max_context
    if not (given.max_model_len or model.estimated) and (chosen.context or 0) > limit:
        raise RequestError(f"This model allows a context of at most {limit}.", "Lower --context.")
    if model.splits_a_group(chosen.workers or 1) and not judged.machine.has_own_memory:
        raise HostError(
            f"{chosen.workers} workers would split a group of {model.group} quantised inputs.",
            "Use a smaller --tensor-parallel-size, or weights with smaller groups.",
        )
    found = best_fit(judged, chosen)
    _need_shared_memory(judged, found.placement)
    # With these options, the weights take less here than they do in the checkpoint.
    shrinks = support.NAMED_FORMAT in judged.features or any(
        w.startswith("--nnodes") for w in given.others
    )
    if not found.fits and (shrinks or chosen.stages > 1):
        return _unknown(judged, chosen, "The weights may not fit.")
    if not found.fits:
        raise _refuse(judged, chosen, found)
    weights = f" with {chosen.quantize} weights" if chosen.quantize else ""
    judged.ctx.reporter.note(
        f"{found.dtype}{weights}, a context of {found.context}, "
        f"about {found.peak_bytes / GIB:.1f} GiB"
    )
    if found.users is not None:
        judged.ctx.reporter.note(
            f"a KV cache for {found.users} user{'s' * (found.users != 1)} with "
            f"{found.tokens_per_user} tokens each (see --users)"
        )
    each = found.kv_cache_bytes // len(found.placement.nodes)
    options: dict[str, object] = {
        "dtype": found.dtype,
        "max_model_len": found.context,
        "tensor_parallel_size": found.tensor_parallel_size,
        "kv_cache_memory_bytes": max(_LEAST_CACHE, each),
    }
    if found.device_share:  # vLLM's default counts the memory that other programs use
        options["gpu_memory_utilization"] = found.device_share
    return Sized(options, found.placement, found, None if model.estimated else model.layout.kind)


def _unknown(judged: Assessment, chosen: Overrides, why: str) -> Sized:
    unused = ", and --users has no effect" if chosen.users else ""
    judged.ctx.reporter.warn(f"{why} vLLM will choose the context{unused}.")
    here, usable = judged.machine, judged.support.dtypes
    # 16 bits, since the model may be too large for 32.
    halves = [dtype for dtype in usable if dtype != "float32"] or usable
    dtype = chosen.dtype or fit.ranked(halves, judged.config.dtype, here)[0]
    placed = chosen.placed(here, chosen.workers or 1)
    _need_shared_memory(judged, placed)
    nodes = placed.nodes
    weights = judged.stored.bytes_in(dtype) * chosen.replicas if judged.stored else 0
    left = min(here.free, sum(node.free for node in nodes)) - weights
    options: dict[str, object] = {
        "dtype": dtype,
        "max_model_len": chosen.context or launch.LONGEST,
        "kv_cache_memory_bytes": max(_LEAST_CACHE, left // _UNKNOWN_SHARE // len(nodes)),
    }
    return Sized(options, placed)


def decide(judged: Assessment, given: Namespace) -> Sized:
    ctx, chosen = judged.ctx, launch.overrides(judged.ctx, given, judged.machine)
    if judged.support.reason:
        ctx.reporter.warn(judged.support.reason)
    if "auto_map" in judged.config.values and not given.trust_remote_code:
        ctx.reporter.warn("this model has code of its own; if vLLM asks for it, read it first")
    try:
        sized = _known(judged, chosen, given)
    except UnknownShape as error:
        sized = _unknown(judged, chosen, error.message)
    # On a CPU, vLLM's own default is nine tenths of the machine's memory.
    if judged.machine.has_own_memory or given.gpu_memory_utilization:
        del sized.options["kv_cache_memory_bytes"]
    if chosen.quantize:
        sized.options["quantization"] = chosen.quantize
    if sized.kind in (None, "generation", "vision"):
        sized.options.update(parsers.options(judged, given))
    return sized
