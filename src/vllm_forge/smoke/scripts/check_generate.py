"""Generate with vLLM's engine and compare the greedy tokens with transformers'."""

from typing import Any

from forge_report import Mismatch, arguments, check


def generate(reference: Any, engine: dict[str, Any]) -> None:
    from vllm import LLM, SamplingParams

    samples = reference["samples"]
    outputs = LLM(reference["model"], enforce_eager=True, **engine).generate(
        [{"prompt_token_ids": sample["prompt"]} for sample in samples],
        [
            SamplingParams(temperature=0, max_tokens=len(sample["tokens"]), ignore_eos=True)
            for sample in samples
        ],
        use_tqdm=False,
    )
    for sample, output in zip(samples, outputs, strict=True):
        if (tokens := list(output.outputs[0].token_ids)) != sample["tokens"]:
            raise Mismatch(f"vLLM generated {tokens}, transformers {sample['tokens']}")


if __name__ == "__main__":
    check("generate", lambda: generate(**arguments()))
