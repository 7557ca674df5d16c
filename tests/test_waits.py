"""Servers that stall, drip, never end or ask for an hour. The limits are lowered for each run."""

import hashlib
import json
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import trustme
from support.loopback import Server

from vllm_forge import network, process, settings
from vllm_forge.errors import DownloadError
from vllm_forge.store import deadline, download, http

BODY = bytes(range(256)) * 1024
OK = b"HTTP/1.0 200 OK\r\n"
FAULTS = {
    "silent": (b"", b""),
    "dripping headers": (OK + b"A: ", b"a"),
    "stalled body": (OK + b"\r\n", b""),
    "dripping body": (OK + b"\r\n", b" "),
    "endless body": (OK + b"\r\n", b" " * (1 << 20)),
    "endless events": (OK + b"\r\n", b'data: {"choices": []}\n\n' * 5000),
}


class Faulty(BaseHTTPRequestHandler):
    """Its route for a method is an answer, or a start and what then repeats without end."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.path)
        answer = self.server.routes["stream" if b'"stream"' in sent else self.command]
        with suppress(OSError):
            self.wfile.write(answer if isinstance(answer, bytes) else answer[0])
            if isinstance(answer, tuple) and not answer[1]:
                self.rfile.read()
            while isinstance(answer, tuple) and answer[1]:
                self.wfile.write(answer[1])
                time.sleep(0.01)

    do_POST = do_HEAD = do_GET


@pytest.fixture
def faulty():
    with Server(Path("faulty"), Faulty) as running:
        yield running


def forge_with(lowered, *words):
    code = (
        "from vllm_forge.cli.program import main\n"
        "from vllm_forge.commands import probe\n"
        "from vllm_forge.serving import endpoint\n"
        "from vllm_forge.models import hubs\n"
        "from vllm_forge.store import deadline, download, http\n"
        f"{lowered}\nmain()"
    )
    argv = [sys.executable, "-c", code, *words, "--json"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    return done.returncode, json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("fault", list(FAULTS)[:4])
def test_a_stalled_download_ends_and_then_succeeds(context, faulty, monkeypatch, caplog, fault):
    def get():
        sha256, url = hashlib.sha256(BODY).hexdigest(), faulty.url
        return download.download(context().store, "f", sha256, lambda: url, lambda *_: None)

    faulty.routes["GET"] = FAULTS[fault]
    with monkeypatch.context() as lowered:
        lowered.setattr(download, "TIMEOUT", (15, 0.1))
        lowered.setattr(http, "LONGEST_PAUSE", 0)
        with pytest.raises(DownloadError, match=r"Could not download f: 127.0.0.1 sent"):
            get()
    assert "stalled; attempt 4 of 4" in caplog.text
    faulty.routes["GET"] = OK + b"\r\n" + BODY
    assert get().read_bytes() == BODY


def test_a_wait_is_told_and_can_be_interrupted(faulty, monkeypatch, caplog):
    def advance(*_):
        if "waiting for 127.0.0.1" in caplog.text:
            raise KeyboardInterrupt

    monkeypatch.setattr(deadline, "NOTE_SECONDS", 0.01)
    faulty.routes["GET"] = FAULTS["silent"]
    with pytest.raises(KeyboardInterrupt):
        http.transfer(faulty.url, Path("part"), advance, (15, 30))


def test_a_tls_connection_outlasts_a_pause(monkeypatch):
    class Pausing(Faulty):
        def do_GET(self):
            for part in (OK + b"\r\n", BODY):
                time.sleep(0.05)
                self.wfile.write(part)

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path("ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "ca.pem")
    monkeypatch.setattr(deadline, "NOTE_SECONDS", 0.005)
    server = Server(Path("served"), Pausing)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    with server:
        http.transfer(server.url.replace("http", "https"), Path("part"), lambda *_: None, (15, 30))
    assert Path("part").read_bytes() == BODY


@pytest.mark.parametrize("asked", ["3600", "Fri, 31 Dec 2100 23:59:59 GMT", "soon"])
def test_retry_after_is_capped_and_told(faulty, monkeypatch, asked):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", faulty.url)
    faulty.routes["GET"] = f"HTTP/1.0 429 Busy\r\nRetry-After: {asked}\r\n\r\n".encode()
    code, found, said = forge_with("http.LONGEST_PAUSE = 0", "newer")
    assert (code, len(faulty.requests), said.count("127.0.0.1 answers 429")) == (4, 4, 3)
    assert ("asks for" in said) == (asked != "soon")
    assert "limits your requests" in found["error"]["advice"]


def test_an_index_page_that_drips(faulty, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", faulty.url)
    faulty.routes["GET"] = FAULTS["dripping body"]
    code, found, _ = forge_with("download.TIMEOUT = (15, 0.2)", "newer")
    assert (code, "did not finish" in found["error"]["message"]) == (4, True)


def test_a_hub_that_asks_for_an_hour(faulty, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_FORGE_MODEL_ENDPOINT", faulty.url)
    monkeypatch.setenv("HF_ENDPOINT", faulty.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    for method in ("HEAD", "GET"):
        faulty.routes[method] = b"HTTP/1.0 429 Busy\r\nRetry-After: 3600\r\n\r\n"
    code, found, _ = forge_with("hubs.CONFIG_SECONDS = 2", "fit", "a/b", "--hub", "huggingface")
    assert (code, "the hub sent too little" in found["error"]["message"]) == (4, True)


@pytest.mark.parametrize("fault", ["dripping headers", "dripping body", "endless body"])
def test_a_list_of_models_that_never_ends(faulty, fault):
    faulty.routes["GET"] = FAULTS[fault]
    code, found, _ = forge_with("endpoint.LIST_SECONDS = 0.3", "probe", faulty.url)
    assert (code, found["problem"] in ("forwarded-port", "not-the-server")) == (6, True)


@pytest.mark.parametrize("fault", list(FAULTS)[:4])
def test_probe_has_one_deadline(faulty, fault):
    faulty.routes = {"GET": OK + b'\r\n{"data": [{"id": "m"}]}', "POST": FAULTS[fault]}
    code, found, _ = forge_with("probe.SECONDS = 0.3", "probe", faulty.url)
    assert (code, "did not finish in" in found["checks"][1]["reason"]) == (6, True)
    assert [check["status"] for check in found["checks"]] == ["passed", "failed"] + ["not_run"] * 4


@pytest.mark.parametrize("fault", ["endless body", "endless events", None])
def test_a_stream_has_a_size_limit(faulty, fault):
    answer = b'{"choices": [{"text": "7"}]}'
    whole = OK + b"\r\ndata: " + answer + b"\r\n\r\ndata: [DONE]"
    faulty.routes = {"GET": OK + b'\r\n{"data": [{"id": "m"}]}', "POST": OK + b"\r\n" + answer}
    faulty.routes["stream"] = FAULTS.get(fault, whole)
    streaming = forge_with("", "probe", faulty.url)[1]["checks"][-1]
    assert "sent more than" in streaming["reason"] if fault else streaming["status"] == "passed"


def test_git_gives_up_on_a_silent_server(context, faulty, monkeypatch):
    monkeypatch.setitem(network._GIT_STALL, "GIT_HTTP_LOW_SPEED_TIME", "1")
    faulty.routes["GET"] = FAULTS["silent"]
    with network.configured(settings.load({})):
        env = process.environment(network=True)
        child = process.run(["git", "ls-remote", faulty.url], context().log, env=env, timeout=60)
    assert "too slow" in "".join(child.lines)
