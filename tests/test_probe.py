"""What stands between a client and a server. test_real_serving.py probes a real vLLM."""

import json
import math
import socket
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from support.loopback import Server

from vllm_forge.serving import endpoint
from vllm_forge.serving.probe import Probe


class Garbled(BaseHTTPRequestHandler):
    """Lists a model, and gives every request another answer."""

    def log_message(self, *_):
        pass

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if self.path != "/v1/models":
            self.answer(404, {"detail": "Not Found"})
        elif self.headers.get("Authorization") != "Bearer right":
            self.answer(401, {"error": "Unauthorized"})
        else:
            self.answer(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        self.server.requests.append(self.rfile.read(int(self.headers["Content-Length"])))
        logprobs = {"token_logprobs": [-3], "top_logprobs": [{"a": -0.1, "b": -3}]}
        choice = {"text": str(len(self.server.requests)), "logprobs": logprobs}
        self.answer(200, {"choices": [choice | {"message": {"role": "assistant", "content": ""}}]})


@pytest.fixture
def api():
    with Server(Path("api"), Garbled) as running:
        yield running.url


@pytest.fixture
def probe(forge, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(*words):
        done = forge("probe", *words, "--json")
        assert done.returncode == 6, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_wrong_path_key_and_model_are_told_apart(probe, api):
    assert probe(api)["problem"] == "missing-key"
    assert probe(api, "--api-key", "wrong")["problem"] == "wrong-key"
    misled = probe(f"{api}/api/v1/", "--api-key", "right")
    assert (misled["problem"], misled["error"]["advice"]) == ("wrong-path", f"Use {api}/v1.")
    misnamed = probe(f"{api}/v1/chat/completions", "--api-key", "right", "--model", "other")
    assert (misnamed["problem"], misnamed["error"]["advice"]) == (
        "wrong-model",
        "It has: 'served'.",
    )
    assert probe(api.replace("http", "https"))["problem"] == "tls"


def test_inference_that_is_open_beside_the_key_is_reported(probe, api):
    found = {check["name"]: check for check in probe(api, "--api-key", "right")["checks"]}
    assert "no key for /invocations" in found["serve.key"]["reason"]


def test_a_port_with_nothing_or_something_else_behind_it(probe, server):
    with socket.create_server(("127.0.0.1", 0)) as forward:
        address = f"127.0.0.1:{forward.getsockname()[1]}"
        threading.Thread(target=lambda: forward.accept()[0].close(), daemon=True).start()
        assert probe(address)["problem"] == "forwarded-port"
    assert probe(address)["problem"] == "unreachable"
    assert probe(server.url)["problem"] == "not-the-server"
    server.faults = [502]
    assert probe(server.url)["problem"] == "forwarded-port"


def test_each_check_fails_on_garbled_answers(probe, api):
    found = probe(api, "--api-key", "right")
    assert [check["status"] for check in found["checks"]] == ["passed"] + ["failed"] * 6
    assert found["tokens_per_second"] is None


@pytest.mark.parametrize("url", ["ftp://host", "http://me:s3cret@host", "http://[", "host:port"])
def test_what_is_no_address(forge, url):
    done = forge("probe", url)
    assert (done.returncode, "s3cret" in done.stderr) == (2, False)


class OneKind(Garbled):
    """Takes requests only at the paths in `routes`, each with the function that answers there."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(body)
        if "Authorization" not in self.headers:
            return self.answer(401, {"error": "Unauthorized"})
        if answer := self.server.routes.get(self.path):
            sent = body if b"RIFF" in body else json.loads(body)
            return self.answer(200, answer(sent, len(self.server.requests)))
        return self.answer(404, {"detail": "Not Found"})


def rows(key, value, listed="data"):
    def answer(body, _):
        texts = body.get("input") or body["documents"]
        return {
            listed: [{"index": n, key: value(t, len(texts))} for n, t in enumerate(texts)][::-1]
        }

    return answer


def scores(value):
    return rows("relevance_score", value, "results")


KINDS = [
    ("embeddings", "/v1/embeddings", rows("embedding", lambda text, _: [1, len(text)]), None),
    ("embeddings", "/v1/embeddings", rows("embedding", lambda *_: [1, 2]), "same values"),
    ("embeddings", "/v1/embeddings", rows("embedding", lambda *_: [math.nan]), "nan"),
    ("embeddings", "/v1/embeddings", rows("embedding", lambda t, n: [len(t) * n]), "in a batch"),
    ("reranking", "/v1/rerank", scores(lambda text, _: len(text)), None),
    ("reranking", "/v1/rerank", scores(lambda *_: 0.5), "same values"),
    ("classification", "/classify", rows("probs", lambda text, _: [1 / len(text)]), None),
    ("classification", "/classify", rows("probs", lambda *_: [0.5, 0.5]), "same values"),
    ("pooling", "/pooling", rows("data", lambda text, _: [[1, len(text)]]), None),
    ("pooling", "/pooling", rows("data", lambda *_: []), "texts gave"),
    ("speech", "/v1/audio/transcriptions", lambda *_: {"text": "Beep."}, None),
    ("speech", "/v1/audio/transcriptions", lambda _, count: {"text": str(count)}, "and then"),
]


@pytest.mark.parametrize(("kind", "path", "answer", "fault"), KINDS)
def test_each_kind_is_found_and_its_check_can_fail(forge, kind, path, answer, fault):
    with Server(Path("api"), OneKind) as running:
        running.routes[path] = answer
        done = forge("probe", running.url, "--api-key", "right", "--json")
    found = json.loads(done.stdout)
    (_, check, key) = found["checks"]
    assert (key["name"], key["status"]) == ("serve.key", "passed")
    assert (found["offers"], check["name"]) == ([kind], f"serve.{kind}")
    assert (done.returncode, (fault or "") in (check["reason"] or "")) == (6 if fault else 0, True)


@pytest.mark.parametrize(
    ("counts", "sees", "status"), [(1, 1, "passed"), (1, 0, "failed"), (0, 0, None)]
)
def test_an_image_has_to_change_the_answer(counts, sees, status):
    def chat(body, _):
        said = str(body["messages"])
        usage = {"prompt_tokens": 9 + counts * said.count("image/png")}
        logprobs = {"content": [{"logprob": hash(said) * sees}]}
        return {"choices": [{"logprobs": logprobs}], "usage": usage}

    with Server(Path("api"), OneKind) as running:
        running.routes["/v1/chat/completions"] = chat
        found = Probe(endpoint.parse(running.url, "key"), "served").check_offered("vision")
    assert [check.status for check in found] == ([status] if status else [])


def called(arguments, name="get_weather"):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("part", "message", "tokens", "status"),
    [
        ("tools", called('{"city": "Oslo"}'), 9, "passed"),
        ("tools", called('{"city": "Oslo"}', "other"), 9, "failed"),
        ("tools", called('{"city": '), 9, "failed"),
        ("tools", {"content": "<tool_call>"}, 9, "failed"),
        ("tools", {"content": None}, 256, "not_run"),
        ("json_schema", {"content": '{"city": "Lima"}'}, 9, "passed"),
        ("json_schema", {"content": '{"city": "Rome"}'}, 9, "failed"),
        ("json_schema", {"content": None, "reasoning": '{"city": "Lima"}'}, 9, "failed"),
    ],
)
def test_a_call_and_a_schema_have_to_be_followed(part, message, tokens, status):
    answer = {"choices": [{"message": message}], "usage": {"completion_tokens": tokens}}
    with Server(Path("api"), OneKind) as running:
        running.routes["/v1/chat/completions"] = lambda *_: answer
        assert Probe(endpoint.parse(running.url, "key"), "served").check(part).status == status


@pytest.mark.parametrize(("code", "status"), [(400, "not_run"), (500, "failed")])
def test_a_refused_schema_is_no_pass_and_a_crash_is_a_failure(code, status):
    class Refusing(Garbled):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(code, {"error": "no"})

    with Server(Path("api"), Refusing) as running:
        found = Probe(endpoint.parse(running.url, "key"), "served").check("json_schema")
    assert (found.status, f"answered {code}" in found.reason) == (status, True)


def test_a_server_that_takes_nothing_fails(probe):
    with Server(Path("api"), OneKind) as running:
        found = probe(running.url, "--api-key", "right")
    assert (found["offers"], "answered 404" in found["checks"][1]["reason"]) == ([], True)
