"""The options that size a server: its dtype, context, workers and KV cache."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict, dataclass

from vllm_forge.errors import HostError, RequestError
from vllm_forge.host.numa import Node
from vllm_forge.host.resources import GIB, MIB
from vllm_forge.models import fit, support
from vllm_forge.models.assessment import Assessment
from vllm_forge.models.config import UnknownShape
from vllm_forge.models.fit import Fit, Overrides
from vllm_forge.serving import launch

_LEAST_CACHE = 64 * MIB
"""For a model that keeps nothing. vLLM takes 0 to mean its default."""
_UNKNOWN_SHARE = 4
"""A model of unknown sizes gets one part in this many of the memory that its weights leave."""


@dataclass(frozen=True)
class Sized:
    options: dict[str, object]
    nodes: list[Node]
    fit: Fit | None = None
    kind: str | None = None


def _refuse(judged: Assessment, found: Fit) -> HostError:
    shorter = f"--context {found.max_context} or " if found.max_context else ""
    formats = support.formats(judged.machine)
    smaller = f" These formats take less memory, and run here: {formats}." if formats else ""
    return HostError(
        f"{judged.place.name} does not fit: in {found.dtype} it takes {found.peak_bytes / GIB:.1f} "
        f"GiB, {found.weights_bytes / GIB:.1f} of them weights, and "
        f"{found.free_bytes / GIB:.1f} are free, of which a tenth is kept spare.",
        f"Use {shorter}a smaller model, or free some memory.{'' if judged.format else smaller}",
        report={
            "fit": asdict(found) | {"runs": judged.support.runs, "reason": judged.support.reason}
        },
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
    found = fit.choose(model, judged.machine, judged.support.dtypes, chosen)
    # With these options, the weights take less here than they do in the checkpoint.
    shrinks = any(word.startswith(("--quantization", "-q", "--nnodes")) for word in given.others)
    if not found.fits and (shrinks or chosen.stages > 1):
        return _unknown(judged, chosen, "The weights may not fit.")
    if not found.fits:
        raise _refuse(judged, found)
    judged.ctx.reporter.note(
        f"{found.dtype}, a context of {found.context}, about {found.peak_bytes / GIB:.1f} GiB"
    )
    options: dict[str, object] = {
        "dtype": found.dtype,
        "max_model_len": found.context,
        "tensor_parallel_size": found.tensor_parallel_size,
        "kv_cache_memory_bytes": max(_LEAST_CACHE, found.kv_cache_bytes // len(found.nodes)),
    }
    return Sized(options, found.nodes, found, None if model.estimated else model.layout.kind)


def _unknown(judged: Assessment, chosen: Overrides, why: str) -> Sized:
    judged.ctx.reporter.warn(f"{why} vLLM will choose the context.")
    here, usable = judged.machine, judged.support.dtypes
    # 16 bits, since the model may be too large for 32.
    halves = [dtype for dtype in usable if dtype != "float32"] or usable
    dtype = chosen.dtype or fit.ranked(halves, judged.config.dtype, here)[0]
    nodes = fit.places(here, (chosen.workers or 1) * chosen.stages * chosen.replicas)
    weights = judged.stored.bytes_in(dtype) * chosen.replicas if judged.stored else 0
    left = min(here.free, sum(node.free for node in nodes)) - weights
    options: dict[str, object] = {
        "dtype": dtype,
        "max_model_len": chosen.context or launch.LONGEST,
        "kv_cache_memory_bytes": max(_LEAST_CACHE, left // _UNKNOWN_SHARE // len(nodes)),
    }
    return Sized(options, nodes)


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
    return sized
