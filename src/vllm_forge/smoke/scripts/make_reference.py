"""Write what transformers generates from a model in float32. With no model, make a tiny Llama."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from forge_report import arguments
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NEW_TOKENS = 16
PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):",
    # With one token a byte, this one crosses from the first block of the KV cache into the second.
    "A wheel that is built on one machine has to run on the next one as well, and the only way to "
    "know that it does is to let it write a few words and",
)
# Two tokens whose log probabilities are this close can swap places through rounding alone.
TIE = 1e-3
CHAT = "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}assistant:"


def tiny_llama(folder: Path) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    wrapped.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(wrapped),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.1,  # large enough that the next token depends on all that came before
        bos_token_id=None,
        eos_token_id=wrapped.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def greedy(model: Any, prompt: list[int]) -> dict[str, Any]:
    tokens: list[int] = []
    logprobs: list[float] = []
    while len(tokens) < NEW_TOKENS:
        best = model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1).topk(2)
        if tokens and best.values[0] - best.values[1] < TIE:
            break
        tokens.append(best.indices[0].item())
        logprobs.append(best.values[0].item())
    return {"prompt": prompt, "tokens": tokens, "logprobs": logprobs}


def main(out: str, model: str | None) -> None:
    folder = Path(model or Path(out, "model"))
    if not model:
        tiny_llama(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False
    )
    with torch.no_grad():
        samples = [greedy(network.eval(), tokenizer.encode(prompt)) for prompt in PROMPTS]
    reference = {
        "model": str(folder),
        "chat_template": None if tokenizer.chat_template else CHAT,
        "samples": samples,
    }
    Path(out, "reference.json").write_text(json.dumps(reference))


if __name__ == "__main__":
    # Hidden, or transformers would import it, which fails wherever CANN is not set up.
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    main(**arguments())
