"""The KL divergence from float32 of a Llama whose weights are quantised in several ways.

Run it with an installation's Python. `argv` has a model, a file of text, and perhaps the model's
q4_0.gguf, which needs the package gguf.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from vllm import _cpu_variant
from vllm._cpu_matrix import Matrix

TOKENS = 1024


def multiply(matrix: Any, x: Any) -> Any:
    return matrix.multiply(x.bfloat16()).float()


def ours(layers: dict[str, Any], bits: int, rounds: bool, output: bool) -> Iterator[Any]:
    for name, layer in layers.items():
        if name == "lm_head" and not output:
            yield partial(torch.nn.functional.linear, weight=layer.weight)
        else:
            matrix = Matrix.quantize(layer.weight, 8 if name == "lm_head" else bits)
            yield partial(multiply, replace(matrix, rounds_inputs=rounds))


def q4_0(layers: dict[str, Any], path: str, config: Any) -> Iterator[Any]:
    """The weights of llama.cpp's own file, with exact inputs."""
    import gguf

    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name in layers:
        tensor = stored.get(f"{names.get_name(name)}.weight") or stored["token_embd.weight"]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj", "k_proj")):  # make_gguf.py has reordered their rows
            weight = (
                weight.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            )
        yield partial(torch.nn.functional.linear, weight=weight)


def main(name: str, text: str, gguf_file: str | None = None) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode(Path(text).read_text(encoding="utf-8"))
    pieces = torch.tensor(tokens[: 2 * TOKENS]).view(2, TOKENS)
    wanted = model(pieces).logits.log_softmax(-1)
    layers = {n: each for n, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    ways = {
        "4-bit layers, exact inputs": ours(layers, 4, rounds=False, output=False),
        "4-bit layers, rounded inputs": ours(layers, 4, rounds=True, output=False),
        "--quantize int4": ours(layers, 4, rounds=True, output=True),
        "--quantize int8": ours(layers, 8, rounds=True, output=True),
    } | ({"Q4_0": q4_0(layers, gguf_file, model.config)} if gguf_file else {})
    for way, forwards in ways.items():
        for layer, forward in zip(layers.values(), forwards, strict=True):
            layer.forward = forward
        gaps = wanted - model(pieces).logits.log_softmax(-1)
        print(f"{way}: {(wanted.exp() * gaps).sum(-1).mean():.4f}", flush=True)


if __name__ == "__main__":
    _cpu_variant.load()
    torch.set_grad_enabled(False)
    main(*sys.argv[1:])
