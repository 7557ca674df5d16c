"""For each kind of model: ask vLLM, and then ask transformers the same."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from forge_checkpoints import LETTERS, SPEECH_TOKENS
from forge_report import Mismatch
from PIL import Image
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

# The longest prompt crosses a block of the KV cache, a sliding window and a chunk of the prefill.
PROMPT_LENGTHS = (5, 40, 150)
NEW_TOKENS = 8
TEXTS = ("Which wheel fits this CPU?", "The one that was built for it.", "Rain fell all day. " * 8)


@dataclass(frozen=True)
class Models:
    llm: Any
    reference: Any
    processor: Any
    adapter: Path | None


Errors = Callable[[], Iterator[float]]
"""Runs transformers, and gives how far vLLM is from it in each token, vector or score."""


def _generate(
    models: Models, prompts: list[Any], logits: Callable[[int, list[int]], Any]
) -> Errors:
    """transformers follows vLLM's tokens, so that a near tie does not end the comparison.

    `logits` takes the number of a prompt, and the tokens that vLLM added to it.
    """
    greedy = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=10, detokenize=False
    )
    adapter = models.adapter and LoRARequest("adapter", 1, str(models.adapter))
    ask = partial(models.llm.generate, sampling_params=greedy, lora_request=adapter, use_tqdm=False)
    outputs = [*enumerate(ask(prompts)), (-1, ask(prompts[-1:])[0])]  # again, from the prefix cache

    def errors() -> Iterator[float]:
        for number, answer in outputs:
            output = answer.outputs[0]
            tokens = list(output.token_ids)
            wanted = logits(number, tokens[:-1])[0, -NEW_TOKENS:].log_softmax(-1)
            for token, found, row in zip(tokens, output.logprobs, wanted, strict=True):
                off = torch.tensor([each.logprob for each in found.values()]) - row[list(found)]
                behind_the_best = (row.max() - row[token]) / 2  # both of them may be off
                yield torch.maximum(off.abs().max(), behind_the_best).item()

    return errors


def _token_prompts() -> list[list[int]]:
    seeded = torch.Generator().manual_seed(1)
    return [torch.randint(len(LETTERS), (n,), generator=seeded).tolist() for n in PROMPT_LENGTHS]


def text(models: Models) -> Errors:
    prompts = _token_prompts()

    def logits(number: int, added: list[int]) -> Any:
        return models.reference(torch.tensor([prompts[number] + added]), use_cache=False).logits

    return _generate(models, [{"prompt_token_ids": each} for each in prompts], logits)


def speculate(models: Models) -> Errors:
    """The right tokens prove nothing unless drafts were made and judged."""
    errors = text(models)
    counts = {each.name: getattr(each, "value", 0) for each in models.llm.get_metrics()}
    made, kept = (counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    print(f"{kept} of {made} draft tokens were kept")
    has_model = models.llm.llm_engine.vllm_config.speculative_config.method == "draft_model"
    # No n-gram foretells what a random model says, but a model that is almost the same does.
    if not (made / 4 if has_model else 0) <= kept < made:
        raise Mismatch(f"{kept} of {made} draft tokens were kept")
    return errors


def embedded(models: Models) -> Errors:
    """The embeddings are those of no token."""
    table = models.reference.get_input_embeddings().weight.detach()
    prompts = [(table[each] + table[each].flip(0)) / 2 for each in _token_prompts()]

    def logits(number: int, added: list[int]) -> Any:
        given = torch.cat([prompts[number], table[added]])
        return models.reference(inputs_embeds=given[None], use_cache=False).logits

    return _generate(models, [{"prompt_embeds": each} for each in prompts], logits)


def process(models: Models) -> Errors:
    """With forge_processor.py. The engine reports the log probabilities after it."""
    prompts = _token_prompts()

    def logits(number: int, added: list[int]) -> Any:
        tokens = prompts[number] + added
        found = models.reference(torch.tensor([tokens]), use_cache=False).logits
        for position in range(len(tokens)):
            found[0, position:, tokens[position]] = -1e4
        return found

    return _generate(models, [{"prompt_token_ids": each} for each in prompts], logits)


def vision(models: Models) -> Errors:
    images = [Image.fromarray(torch.randint(256, (h, 40, 3)).byte().numpy()) for h in (40, 64)]
    prompt = f"<image>{TEXTS[0]}"

    def logits(number: int, added: list[int]) -> Any:
        given = models.processor(text=prompt, images=images[number], return_tensors="pt")
        tokens = torch.tensor([given.input_ids[0].tolist() + added])
        return models.reference(input_ids=tokens, pixel_values=given.pixel_values).logits

    prompts = [{"prompt": prompt, "multi_modal_data": {"image": each}} for each in images]
    return _generate(models, prompts, logits)


def speech(models: Models) -> Errors:
    rate = models.processor.feature_extractor.sampling_rate
    times = torch.arange(20 * rate) / rate
    sounds = [(torch.sin(pitch * times**2) / 2).numpy() for pitch in (100, 900)]
    start = models.processor.tokenizer.convert_tokens_to_ids(SPEECH_TOKENS)

    def logits(number: int, added: list[int]) -> Any:
        heard = models.processor(sounds[number], sampling_rate=rate, return_tensors="pt")
        return models.reference(**heard, decoder_input_ids=torch.tensor([start + added])).logits

    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, rate)}},
            "decoder_prompt": {"prompt_token_ids": start},
        }
        for sound in sounds
    ]
    return _generate(models, prompts, logits)


def embed(models: Models) -> Errors:
    prompts = _token_prompts()
    outputs = models.llm.embed([{"prompt_token_ids": each} for each in prompts], use_tqdm=False)

    def errors() -> Iterator[float]:
        for prompt, output in zip(prompts, outputs, strict=True):
            wanted = models.reference(torch.tensor([prompt])).last_hidden_state[0, 0]
            found = torch.tensor(output.outputs.embedding) * wanted.norm()  # vLLM's has length 1
            yield (found - wanted).abs().max().item()

    return errors


def rerank(models: Models) -> Errors:
    outputs = models.llm.score(TEXTS[0], list(TEXTS), use_tqdm=False)

    def errors() -> Iterator[float]:
        for document, output in zip(TEXTS, outputs, strict=True):
            pair = models.processor(TEXTS[0], document, return_tensors="pt")
            wanted = models.reference(**pair).logits[0, 0]
            yield (torch.tensor(output.outputs.score).logit() - wanted).abs().item()

    return errors


TASKS = {
    task.__name__: task
    for task in (text, speculate, embedded, process, vision, speech, embed, rerank)
}
