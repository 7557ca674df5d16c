"""One request of each kind that a server may offer, within a time limit for all of them."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import requests

from vllm_forge.redaction import redact
from vllm_forge.serving import samples
from vllm_forge.serving.endpoint import LIST_SECONDS, Endpoint, TooLarge, Upload

KINDS = ("generation", "vision", "embeddings", "reranking", "classification", "pooling", "speech")
TEXTS = ("The cat sleeps on the warm mat.", "Stock prices fell sharply on Monday.")
TOKENS = 8
BAD_ANSWERS = (OSError, AttributeError, ArithmeticError, LookupError, TypeError, ValueError)
"""What reading an answer of the wrong shape raises."""
_SECONDS = 900
"""A compiled server's first request of a kind compiles its part of the sampler."""
_STREAM_BYTES = 1 << 18
"""Over ten times what the tokens that we ask for take."""
_NO_SUCH_PATH = (404, 405, 501)
_DECLINED = re.compile(
    r"not support|unsupported|not a multimodal|at most 0|requires .*--tool-call-parser",
    re.IGNORECASE,
)


class Mismatch(Exception):
    """The server gave a wrong answer."""


class NotOffered(Mismatch):
    """The server does not take this kind of request."""


class NoChatTemplate(Mismatch):
    pass


class Refused(Mismatch):
    """The server finds fault with the request."""


FAILURES = (Mismatch, TooLarge, *BAD_ANSWERS)


def why(error: Exception) -> str:
    plain = isinstance(error, Mismatch | TooLarge | requests.ReadTimeout)
    return str(error) if plain else f"no proper answer: {error!r}"


class Client:
    def __init__(self, endpoint: Endpoint, model: str, seconds: float = math.inf) -> None:
        self._endpoint, self._model = endpoint, model
        self._deadline = time.monotonic() + seconds
        self._late = f"the checks did not finish in {seconds:.0f} seconds"
        self._paths: set[str] = set()

    def learn_paths(self) -> None:
        """If it lists them, we need not leave a 404 in its log for each that it lacks."""
        with suppress(*FAILURES):
            listed = self._endpoint.request("../openapi.json", seconds=LIST_SECONDS).json()["paths"]
            self._paths = set(listed) if "/v1/models" in listed else set()

    def send(self, path: str, body: dict[str, Any], file: bytes | None = None) -> requests.Response:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise Mismatch(self._late)
        where = path.removeprefix("..") if path.startswith("..") else f"/v1/{path}"
        if self._paths and where not in self._paths:
            raise NotOffered(f"the server has no {where}")
        body = {"model": self._model} | body
        size = {"most": _STREAM_BYTES} if body.get("stream") else {}
        sent = Upload(body, ("sound.wav", file, "audio/wav")) if file else body
        response = self._endpoint.request(path, sent, seconds=min(_SECONDS, left), **size)
        if (status := response.status_code) == requests.codes.ok:
            return response
        if "chat template" in response.text:
            raise NoChatTemplate("the model has no chat template")
        start = redact(response.text[:4000])[:300]  # a key that is cut in two is not found
        declined = status in _NO_SUCH_PATH or _DECLINED.search(start)
        kind = NotOffered if declined else Refused if status in (400, 422) else Mismatch
        raise kind(f"{where} answered {status}: {start!r}")

    def post(self, path: str, **body: Any) -> requests.Response:
        """A request for text."""
        return self.send(path, {"max_tokens": TOKENS, "temperature": 0} | body)

    def _in_order(self, path: str, texts: Sequence[str], key: str) -> list[Any]:
        rows = self.send(path, {"input": list(texts)}).json()["data"]
        return [row[key] for row in sorted(rows, key=lambda row: row["index"])]

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        return self._in_order("embeddings", texts, "embedding")

    def classify(self, texts: Sequence[str]) -> list[list[float]]:
        return self._in_order("../classify", texts, "probs")

    def pool(self, texts: Sequence[str]) -> list[list[float]]:
        """Each text's values for all its tokens, one after the other."""
        rows = self._in_order("../pooling", texts, "data")
        return [
            [v for each in row for v in (each if isinstance(each, list) else [each])]
            for row in rows
        ]

    def rerank(self, texts: Sequence[str]) -> list[list[float]]:
        body = {"query": "Where does the cat sleep?", "documents": list(texts)}
        rows = self.send("rerank", body).json()["results"]
        return [[row["relevance_score"]] for row in sorted(rows, key=lambda row: row["index"])]

    def transcribe(self) -> str:
        body = {"temperature": 0, "max_completion_tokens": TOKENS}
        text = self.send("audio/transcriptions", body, samples.sound()).json()["text"]
        if not isinstance(text, str):
            raise Mismatch(f"the transcript is {text!r}")
        return text

    def look(self, colour: tuple[int, int, int] | None) -> Any:
        """The answer to a question about an image of this colour, or about no image."""
        parts: list[Any] = [{"type": "text", "text": "What colour is this?"}]
        if colour:
            parts.insert(0, {"type": "image_url", "image_url": {"url": samples.image(*colour)}})
        messages = [{"role": "user", "content": parts}]
        return self.post("chat/completions", messages=messages, max_tokens=2, logprobs=True).json()

    def try_once(self, kind: str) -> None:
        """Raises one of FAILURES unless a small request of this kind gives finite numbers."""
        numbers: list[Any] = []
        if kind == "generation":
            answer = self.post("completions", prompt="1, 2,", max_tokens=2, logprobs=0).json()
            numbers = answer["choices"][0]["logprobs"]["token_logprobs"]
        elif kind == "vision":
            tokens = self.look((255, 0, 0))["choices"][0]["logprobs"]["content"]
            numbers = [token["logprob"] for token in tokens]
        elif kind == "speech":
            self.transcribe()
        else:
            asks = {
                "embeddings": self.embed,
                "reranking": self.rerank,
                "classification": self.classify,
            }
            numbers = asks.get(kind, self.pool)(TEXTS[:1])[0]
        if not all(each is not None and math.isfinite(each) for each in numbers):
            raise Mismatch("the model gives NaN or infinity; its weights or its dtype may be wrong")
