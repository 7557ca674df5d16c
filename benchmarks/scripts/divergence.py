"""The KL divergence from float32 of 4-bit weights, with exact and with rounded inputs.

Run it with an installation's Python. `argv` has a model, and a file of text.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from vllm import _cpu_four_bit, _cpu_variant

GROUP, TOKENS = 32, 1024


def packed(weight: Any) -> list[Any]:
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
    values = (groups / scales + 8).round().clamp(0, 15).int().view(len(groups), -1, 8)
    words = (values << torch.arange(0, 32, 4, dtype=torch.int32)).sum(2, dtype=torch.int32)
    parts = (words, scales[..., 0], torch.full_like(scales[..., 0], 8))
    return [_cpu_four_bit._panels(part.t()) for part in parts]


def multiply(stored: list[Any], layer: Any, rounds: bool, x: Any) -> Any:
    operands = (x.bfloat16(), *stored, layer.bias, layer.out_features, rounds)
    return torch.ops._C.linear_4bit(*operands).float()


if __name__ == "__main__":
    _cpu_variant.load()
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    text = Path(sys.argv[2]).read_text(encoding="utf-8")
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(sys.argv[1]).encode(text)])
    pieces = tokens[:, : 2 * TOKENS].view(2, TOKENS)
    wanted = model(pieces).logits.log_softmax(-1)
    layers = [(m, packed(m.weight)) for name, m in model.named_modules() if name.endswith("_proj")]
    for rounds in (False, True):
        for layer, stored in layers:
            layer.forward = partial(multiply, stored, layer, rounds)
        gaps = wanted - model(pieces).logits.log_softmax(-1)
        print("rounded" if rounds else "exact", (wanted.exp() * gaps).sum(-1).mean().item())
