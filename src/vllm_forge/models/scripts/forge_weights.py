"""Which of a model's parameters a checkpoint leaves unfilled. No weight is read.

vLLM does not check that for quantised models, nor for most layers of the others. So its own
loaders are given tensors of the right names and shapes, on the meta device.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import _TYPES
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.transformers_utils.repo_utils import list_filtered_repo_files

NEVER_NEEDED = re.compile(r"(g_idx\w*|_shape|input_scale_ub|w\d+_input_global_scale)$")
SMALL = 64
"""A loader may look at the values of a tensor up to this size."""


class Copies(TorchDispatchMode):  # type: ignore[misc]
    """For each storage, the number of values that were copied to each offset."""

    def __init__(self) -> None:
        super().__init__()
        self.made: defaultdict[Any, Counter[int]] = defaultdict(Counter)

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.copy_.default:
            self.made[args[0].untyped_storage()][args[0].storage_offset()] += args[0].numel()
            if args[1].is_meta:  # models from transformers have some parameters in real memory
                return args[0]
        return operator(*args, **(kwargs or {}))

    def skipped_an_expert(self, parameter: Any) -> bool:
        """They may be padded, so each is compared with the others."""
        size, filled = parameter[0].numel(), Counter[int]()
        for offset, count in self.made[parameter.untyped_storage()].items():
            filled[offset // size] += count
        counts = {filled[expert] for expert in range(len(parameter))}
        return len(counts) > 1 and max(counts) <= size


def stand_ins(checkpoint: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, (dtype, shape) in checkpoint["tensors"].items():
        device = "cpu" if math.prod(shape) <= SMALL else "meta"
        yield name, torch.ones(shape, dtype=_TYPES[dtype], device=device)
    for file in () if checkpoint["tensors"] else checkpoint["files"]:
        yield from torch.load(file, map_location="meta", weights_only=True).items()


def loads_only_these(config: Any, model: Any) -> bool:
    """Mistral's own format has other names, and some models take a part from elsewhere."""
    loading, settings = config.load_config, config.model_config
    return not (
        loading.load_format not in ("auto", "hf", "safetensors")
        or dict(loading.model_loader_extra_config or {}).get("enable_weights_track") is False
        or getattr(model, "secondary_weights", None)
        or getattr(model, "allow_patterns_overrides", None)
        or list_filtered_repo_files(settings.model, ["consolidated*"], revision=settings.revision)
    )


def lacks_biases(experts: Any) -> bool:
    """GPTQ makes room for them in any case."""
    return not getattr(getattr(experts, "moe_config", None), "has_bias", True)


def missing(config: Any, model: Any, checkpoint: dict[str, Any]) -> list[str]:
    if not any(checkpoint.values()) or not loads_only_these(config, model):
        return []
    with Copies() as copies:
        if (loaded := model.load_weights(stand_ins(checkpoint))) is None:
            return []
    quantised = config.quant_config
    has_zeros = getattr(quantised, "zero_point", True) and not getattr(quantised, "is_sym", False)
    found = []
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if (
            not parameter.numel()
            or NEVER_NEEDED.search(name)
            or (name.endswith("qzeros") and not has_zeros)
            or (name.endswith(("w13_bias", "w2_bias")) and lacks_biases(module))
            or isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
        ):
            continue
        if name not in loaded and not copies.made[parameter.untyped_storage()]:
            found.append(name)
        elif ".experts" in name and parameter.dim() > 2 and copies.skipped_an_expert(parameter):
            found.append(f"an expert of {name}")
    for name, module in model.named_modules():
        found += (f"{name}.{part}" for part in getattr(module, "pop_missing_shards", list)())
    return found
