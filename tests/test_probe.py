"""What stands between a client and a server. test_real_serving.py probes a real vLLM."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from support.loopback import Server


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
    assert [check["status"] for check in found["checks"]] == ["passed"] + ["failed"] * 5
    assert found["tokens_per_second"] is None


@pytest.mark.parametrize("url", ["ftp://host", "http://me:s3cret@host", "http://[", "host:port"])
def test_what_is_no_address(forge, url):
    done = forge("probe", url)
    assert (done.returncode, "s3cret" in done.stderr) == (2, False)
