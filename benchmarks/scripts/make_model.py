"""Write a model with seeded random weights. `argv` has one of the SHAPES, and a folder.

Run it with the Python of an installation. The largest shape is written as GPTQ, one layer at a
time, since it would not fit into memory in 16 bits.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
GROUP = 128
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
_BOTH = {"hidden_size": 2048, "num_attention_heads": 32, "max_position_embeddings": 8192}
_LLAMA_1B = _BOTH | {"model_type": "llama", "vocab_size": 128256, "tie_word_embeddings": True}
_LLAMA_1B |= {"intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
_QWEN3_30B = _BOTH | {"model_type": "qwen3_moe", "vocab_size": 151936, "head_dim": 128}
_QWEN3_30B |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN3_30B |= {"num_hidden_layers": 48, "num_key_value_heads": 4, "norm_topk_prob": True}
SHAPES = {"1b": _LLAMA_1B, "experts": _QWEN3_30B | {"num_hidden_layers": 4}, "30b": _QWEN3_30B}


def shapes(config: Any) -> dict[str, Any]:
    """By the names in a checkpoint, which keeps the experts apart."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures, found = [type(model).__name__], {}
    for name, weight in model.named_parameters():
        start, _, last = name.rpartition(".")
        if weight.dim() < 3:
            found[name] = weight.shape
        for number in range(len(weight) * (weight.dim() == 3)):
            for part in (parts := last.split("_")[:-1]):
                size = (weight.shape[1] // len(parts), weight.shape[2])
                found[f"{start}.{number}.{part}_proj.weight"] = size
    return found


def tensors(name: str, shape: Any, as_gptq: bool) -> dict[str, Any]:
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    if not (as_gptq and name.endswith("_proj.weight")):
        return {name: (torch.randn(shape) / 50).bfloat16()}
    (outputs, inputs), start = shape, name.removesuffix("weight")
    return {
        f"{start}qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs)).int(),
        f"{start}scales": (torch.randn(inputs // GROUP, outputs) / 230).half(),
        f"{start}qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777).int(),
    }


def write_tokenizer(size: int, folder: Path) -> None:
    """Text is read byte by byte. The other tokens exist so that every reply has text."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"w{n}" for n in range(size - len(letters) - 1)), "</s>"]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=CHAT
    ).save_pretrained(folder)


def main(shape: str, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**SHAPES[shape], dtype="bfloat16")
    config.bos_token_id = config.eos_token_id = config.vocab_size - 1
    files: dict[str, dict[str, Any]] = {}
    for name, size in shapes(config).items():
        layer = name.split(".")[2] if ".layers." in name else "rest"
        files.setdefault(f"model-{layer}.safetensors", {})[name] = size
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    index: dict[str, str] = {}
    for file, sizes in files.items():
        held = {k: v for each in sizes.items() for k, v in tensors(*each, shape == "30b").items()}
        save_file(held, folder / file, {"format": "pt"})
        index |= dict.fromkeys(held, file)
    listing = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    if shape == "30b":
        config.quantization_config = GPTQ
    config.save_pretrained(folder)
    write_tokenizer(config.vocab_size, folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
