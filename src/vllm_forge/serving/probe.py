"""The `serve` checks for any model: with no reference at hand, its answers have to agree."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import requests

from vllm_forge.serving import client
from vllm_forge.serving.client import (
    TEXTS,
    Client,
    Mismatch,
    NoChatTemplate,
    NotOffered,
    Refused,
)
from vllm_forge.serving.endpoint import LIST_SECONDS, Endpoint
from vllm_forge.wheels.checks import Check, failed

_PROMPT = "1, 2, 3, 4, 5, 6,"
"""Its continuation is so plain that other people's requests in the batch do not change it."""
_TIMED_TOKENS = 64
_WHOLE_TOKENS = 256
_GENERATION = ("completion", "logprobs", "sampling", "chat", "streaming")
_INFERENCE = ("/invocations", "/classify", "/pooling", "/score", "/rerank", "/tokenize")
"""Outside of the prefixes that vLLM guards."""
_NOISE = 0.05
"""How far a text's values may move, against their size, when it is sent with other texts."""
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
"""It leaves a model no room to go wrong, however small it is."""
_FUNCTION = {"name": "get_weather", "parameters": _SCHEMA, "strict": True}


class _NotJudged(Mismatch):
    """There is no whole answer, and that need not be the server's fault."""


def _follows_schema(text: object) -> bool:
    try:
        return json.loads(str(text)) in ({"city": "Oslo"}, {"city": "Lima"})
    except ValueError:
        return False


def _agree(ask: Callable[[Sequence[str]], list[list[float]]]) -> list[list[float]]:
    """Each text must give values of its own, whatever is sent with it. Returns those values."""
    together, alone = ask(TEXTS), [ask([text])[0] for text in TEXTS]
    if len(together) != len(TEXTS) or not all(
        row and all(map(math.isfinite, row)) for row in together
    ):
        raise Mismatch(f"{len(TEXTS)} texts gave {str(together)[:80]}")
    if alone[0] == alone[1]:
        raise Mismatch("two different texts gave the same values")
    for one, other in zip(together, alone, strict=True):
        if not math.dist(one, other) <= _NOISE * max(1, math.hypot(*other)):
            raise Mismatch(f"a text gave {str(other)[:60]} alone, and {str(one)[:60]} in a batch")
    return together


class Probe(Client):
    def __init__(self, endpoint: Endpoint, model: str, seconds: float = math.inf) -> None:
        """All its checks together have `seconds`."""
        super().__init__(endpoint, model, seconds)
        self._gave_up = False
        self.offers: list[str] = []
        self.speed: dict[str, float | None] = dict.fromkeys(
            ("tokens_per_second", "first_token_seconds")
        )

    def _choice(self, prompt: str = _PROMPT, **options: Any) -> Any:
        return self.post("completions", prompt=prompt, **options).json()["choices"][0]

    def completion(self) -> None:
        first, second = self._choice()["text"], self._choice()["text"]
        if not first or first != second:
            raise Mismatch(f"one greedy request gave {first!r} and then {second!r}")

    def logprobs(self) -> None:
        found = self._choice(logprobs=2)["logprobs"]
        if not found["token_logprobs"]:
            raise Mismatch("it gave no log probabilities")
        for taken, top in zip(found["token_logprobs"], found["top_logprobs"], strict=True):
            if (
                not max(top.values()) - 1e-3 <= taken <= 0
                or sum(map(math.exp, top.values())) > 1.01
            ):
                raise Mismatch(f"a greedy token has log probability {taken} among {top}")

    def sampling(self) -> None:
        def text(seed: int) -> Any:
            return self._choice("Once upon a time", temperature=2, seed=seed)["text"]

        first = text(1)
        if text(1) != first:
            raise Mismatch("one seed gave two different samples")
        if text(2) == first == text(3):
            raise Mismatch("three seeds gave the same sample")
        if self._choice(temperature=2, top_p=1e-6)["text"] != self._choice()["text"]:
            raise Mismatch("top_p=1e-06 did not give the greedy text")

    def chat(self) -> None:
        messages = [{"role": "user", "content": "Say hello."}]
        reply = self.post("chat/completions", messages=messages).json()["choices"][0]["message"]
        said = any(reply.get(part) for part in ("content", "reasoning", "reasoning_content"))
        if reply["role"] != "assistant" or not said:
            raise Mismatch(f"the chat reply is {reply}")

    def streaming(self) -> None:
        whole, began = self._choice()["text"], time.monotonic()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        response = self.post("completions", prompt=_PROMPT, max_tokens=_TIMED_TOKENS, **options)
        seconds, lines = time.monotonic() - began, response.content.splitlines()
        data = [line[5:].strip() for line in lines if line.startswith(b"data:")]
        if b"[DONE]" not in data:
            raise Mismatch("the stream ended without [DONE]")
        events = list(map(json.loads, data[: data.index(b"[DONE]")]))
        pieces = [choice["text"] for event in events for choice in event["choices"]]
        if not pieces or not "".join(pieces).startswith(whole.rstrip("\ufffd")):
            raise Mismatch(f"it streamed {''.join(pieces)[:80]!r}, and otherwise gave {whole!r}")
        count = (events[-1].get("usage") or {}).get("completion_tokens") or len(pieces)
        self.speed["first_token_seconds"] = round(response.elapsed.total_seconds(), 3)
        # From the request on: behind a proxy that buffers, the pieces all come at once.
        self.speed["tokens_per_second"] = round(count / seconds, 1)

    def _whole_reply(self, question: str, **options: Any) -> Any:
        try:
            answer = self.post(
                "chat/completions",
                messages=[{"role": "user", "content": question}],
                max_tokens=_WHOLE_TOKENS,
                chat_template_kwargs={"enable_thinking": False, "thinking": False},
                **options,
            ).json()
        except Refused as error:  # as with a short context
            raise _NotJudged(str(error)) from error
        if answer["usage"]["completion_tokens"] >= _WHOLE_TOKENS:
            raise _NotJudged(f"the model did not finish in {_WHOLE_TOKENS} tokens")
        return answer["choices"][0]["message"]

    def tools(self) -> None:
        """The call is demanded, since a model may choose to make none."""
        reply = self._whole_reply(
            "What is the weather in Oslo?",
            tools=[{"type": "function", "function": _FUNCTION}],
            tool_choice={"type": "function", "function": {"name": _FUNCTION["name"]}},
        )
        calls = [call["function"] for call in reply.get("tool_calls") or ()]
        if not calls or not all(
            call["name"] == _FUNCTION["name"] and _follows_schema(call["arguments"])
            for call in calls
        ):
            raise Mismatch(f"it was told to call {_FUNCTION['name']}, and gave {str(reply)[:300]}")

    def json_schema(self) -> None:
        wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}
        reply = self._whole_reply("Name the capital of Norway, in JSON.", response_format=wanted)
        if not _follows_schema(reply["content"]):
            raise Mismatch(f"this does not follow the schema: {str(reply)[:300]}")

    def vision(self) -> None:
        red, blue, plain = map(self.look, ((255, 0, 0), (0, 0, 255), None))
        if red["usage"]["prompt_tokens"] <= plain["usage"]["prompt_tokens"]:
            raise NotOffered("it ignores images")
        if red["choices"][0] == blue["choices"][0] and red["choices"][0].get("logprobs"):
            raise Mismatch("a red and a blue image gave the same log probabilities")

    def embeddings(self) -> None:
        _agree(self.embed)

    def reranking(self) -> None:
        _agree(self.rerank)

    def classification(self) -> None:
        _agree(self.classify)  # some models give raw scores, so these need not be probabilities

    def pooling(self) -> None:
        _agree(self.pool)

    def speech(self) -> None:
        if (first := self.transcribe()) != (second := self.transcribe()):
            raise Mismatch(f"one sound gave {first!r} and then {second!r}")

    def key(self) -> None:
        """An empty request runs nothing. A route that takes it or finds fault with it is open."""
        keyless = replace(self._endpoint, key=None)

        def status(path: str, body: object = None) -> int:
            return keyless.request(path, body, seconds=LIST_SECONDS).status_code

        if not self._endpoint.key or status("models") != requests.codes.unauthorized:
            raise NotOffered("it needs no key")
        if opened := [path for path in _INFERENCE if status(f"..{path}", {}) in (200, 400, 422)]:
            raise Mismatch(
                f"it needs no key for {', '.join(opened)}; start it with `vllm-forge serve`, "
                "or close those paths in a proxy"
            )

    def check_key(self) -> list[Check]:
        return list(filter(None, [self._run("key", if_offered=True)]))

    def _run(self, part: str, *, if_offered: bool = False) -> Check | None:
        name = f"serve.{part}"
        if self._gave_up:
            return None if if_offered else Check(name=name, status="not_run", reason=self._late)
        try:
            getattr(self, part)()
        except client.FAILURES as error:
            if if_offered and isinstance(error, NotOffered | NoChatTemplate):
                return None
            if isinstance(error, NoChatTemplate | _NotJudged):
                return Check(name=name, status="not_run", reason=str(error))
            self._gave_up = time.monotonic() >= self._deadline
            return Check(
                name=name,
                status="failed",
                reason=self._late if self._gave_up else client.why(error),
            )
        return Check(name=name, status="passed")

    def check(self, part: str) -> Check:
        found = self._run(part)
        assert found is not None
        return found

    def check_offered(self, *kinds: str) -> list[Check]:
        found = {kind: self._run(kind, if_offered=True) for kind in kinds}
        self.offers += [kind for kind, check in found.items() if check]
        return list(filter(None, found.values()))

    def check_all(self) -> list[Check]:
        """The checks for each kind of request that the server takes. It is asked which."""
        self.learn_paths()
        if first := self._run(_GENERATION[0], if_offered=True):
            self.offers.append("generation")
            done = [first, *map(self.check, _GENERATION[1:])]
            if failed(done):
                return done
            shaped = (self._run(part, if_offered=True) for part in ("tools", "json_schema"))
            return [*done, *filter(None, shaped), *self.check_offered("vision", "speech")]
        if done := self.check_offered("embeddings", "reranking", "classification", "speech"):
            return done
        # With nothing on offer, the checks of generation say what the server answers.
        return self.check_offered("pooling") or list(map(self.check, _GENERATION))
