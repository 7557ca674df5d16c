"""Generate with vLLM's engine and compare the greedy tokens with transformers'."""

from typing import Any

from forge_report import Mismatch, arguments, check


def _greedy(llm: Any, prompts: list[list[int]], lengths: list[int], **more: int) -> list[Any]:
    from vllm import SamplingParams

    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, **more) for n in lengths],
        use_tqdm=False,
    )
    return [output.outputs[0] for output in outputs]


def _compare_closely(sample: Any, output: Any, tolerance: float) -> None:
    """In few bits, two nearly equal tokens can swap places, and what follows cannot be compared."""
    for step, (token, wanted) in enumerate(zip(sample["tokens"], sample["logprobs"], strict=True)):
        taken, found = output.token_ids[step], output.logprobs[step]
        both = [found[each].logprob for each in (token, taken) if each in found]
        if len(both) < 2 or not all(abs(logprob - wanted) <= tolerance for logprob in both):
            raise Mismatch(
                f"at step {step} vLLM took token {taken} at log probability "
                f"{found[taken].logprob:.2f}, transformers {token} at {wanted:.2f}"
            )
        if taken != token:
            return


def generate(reference: Any, engine: dict[str, Any], tolerance: float = 0) -> None:
    from vllm import LLM

    samples = reference["samples"]
    outputs = _greedy(
        LLM(reference["model"], enforce_eager=True, **engine),
        [sample["prompt"] for sample in samples],
        [len(sample["tokens"]) for sample in samples],
        **({"logprobs": 5} if tolerance else {}),
    )
    for sample, output in zip(samples, outputs, strict=True):
        if tolerance:
            _compare_closely(sample, output, tolerance)
        elif (tokens := list(output.token_ids)) != sample["tokens"]:
            raise Mismatch(f"vLLM generated {tokens}, transformers {sample['tokens']}")


if __name__ == "__main__":
    check("generate", lambda: generate(**arguments()))
