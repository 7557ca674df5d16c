"""The `serve` checks of a build, which knows what transformers generates from its model."""

from __future__ import annotations

from typing import Any

from vllm_forge.serving.client import Mismatch
from vllm_forge.serving.endpoint import Endpoint
from vllm_forge.serving.probe import Probe

LOGPROB_TOLERANCE = 0.02


class ReferenceProbe(Probe):
    def __init__(self, endpoint: Endpoint, reference: Any, tolerance: float) -> None:
        super().__init__(endpoint, reference["model"])
        self._samples, self._tolerance = reference["samples"], tolerance

    def _ask(self, path: str, **body: Any) -> Any:
        return self.post(path, ignore_eos=True, return_token_ids=True, **body).json()["choices"][0]

    def _complete(self, sample: Any, **options: Any) -> Any:
        length = len(sample["tokens"])
        return self._ask("completions", prompt=sample["prompt"], max_tokens=length, **options)

    def completion(self) -> None:
        for sample in self._samples:
            tokens = self._complete(sample, temperature=0)["token_ids"]
            if tokens != sample["tokens"]:
                raise Mismatch(f"the server generated {tokens}, transformers {sample['tokens']}")

    def logprobs(self) -> None:
        sample = self._samples[0]
        got = self._complete(sample, temperature=0, logprobs=2)["logprobs"]["token_logprobs"]
        for ours, theirs in zip(got, sample["logprobs"], strict=True):
            if not abs(ours - theirs) <= self._tolerance:
                raise Mismatch(f"a log probability is {ours:.3f}; transformers' is {theirs:.3f}")

    def sampling(self) -> None:
        sample = max(self._samples, key=lambda sample: len(sample["tokens"]))

        def tokens(**options: Any) -> Any:
            return self._complete(sample, **{"temperature": 2, "seed": 1} | options)["token_ids"]

        first = tokens()
        if tokens() != first:
            raise Mismatch("one seed gave two different samples")
        if tokens(seed=2) == first:
            raise Mismatch("two seeds gave the same sample")
        # Each of these leaves only the likeliest token.
        for option, value in (("top_k", 1), ("top_p", 1e-6), ("min_p", 0.9999)):
            if tokens(**{option: value}) != sample["tokens"]:
                raise Mismatch(f"{option}={value} did not give the greedy tokens")

    def chat(self) -> None:
        messages = [{"role": "user", "content": "Say hello."}]
        reply = self._ask("chat/completions", messages=messages, max_tokens=8, temperature=0)
        if reply["message"]["role"] != "assistant" or not reply["message"]["content"]:
            raise Mismatch(f"the chat reply is {reply['message']}")
        if (count := len(reply["token_ids"])) != 8:
            raise Mismatch(f"the chat reply has {count} tokens, not the 8 asked for")
