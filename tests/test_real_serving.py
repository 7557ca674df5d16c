"""From a real result to a reply of each kind, with no compiler on PATH."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import requests
import tomli
from conftest import ROOT
from support import models
from test_compile_cache import free_port

from vllm_forge.envs import records
from vllm_forge.envs.uv import Venv

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK = """
import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], api_key="s3cret")
question = {"role": "user", "content": "What is the capital of France?"}
reply = client.chat.completions.create(model=sys.argv[2], messages=[question], temperature=0)
print(reply.choices[0].message.content)
"""
TINY = """
import json, pathlib, sys, forge_checkpoints as made
model = made.make_model("Qwen3_5ForCausalLM", json.loads(sys.argv[1]), pathlib.Path("tiny"))
made.make_processor("generate", model.config).save_pretrained("tiny")
"""


@pytest.fixture
def served(forge, real_prefix, monkeypatch, tmp_path):
    Path("bin").mkdir()
    Path("bin/lscpu").symlink_to(shutil.which("lscpu"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    monkeypatch.setenv("VLLM_FORGE_PREFIX", str(real_prefix))

    @contextmanager
    def run(*words, is_killed=False, anew=()):
        argv = [*forge.command, "serve", f"--port={free_port()}", "--json", *words]
        with (
            Path("server.log").open("w") as log,
            subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True) as server,
        ):
            try:
                lines = iter(server.stdout.readline, "}\n")
                text = "".join(
                    line or pytest.fail(Path("server.log").read_text()) for line in lines
                )
                ready = json.loads(text + "}")
                assert "url" in ready, ready
                probed = forge("probe", ready["url"], "--json", "--api-key=s3cret")
                assert probed.returncode == 0, probed.stderr
                yield ready | {"pid": server.pid}, json.loads(probed.stdout)
                if is_killed:
                    server.wait(120)
            finally:
                server.send_signal(signal.SIGTERM)
            assert (server.wait(), server.stdout.read()) == (3 if is_killed else 0, "")
        assert "s3cret" not in Path("server.log").read_text()
        assert re.findall("anew, because (.*)", Path("server.log").read_text()) == [*anew]

    return run


def open_routes(address):
    """Of all that the application has logged, and one that a later release might add."""
    log = Path("server.log").read_text()
    listed = re.findall(r"Route: (\S+), (?:Methods: ([A-Z, ]+)|Endpoint)", log)
    assert {"/invocations", "/tokenize", "/metrics"} <= {path for path, _ in listed}
    routes = {(m, path) for path, methods in listed for m in re.findall(r"\w+", methods or "GET")}
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "a" * 22 + "=="
    preflight = {"Origin": "http://a.example", "Access-Control-Request-Method": "POST"}
    with requests.Session() as session:
        session.trust_env = False

        def status(method, path, headers=None):
            return session.request(method, address + path, headers=headers, timeout=60).status_code

        assert status("GET", "/socket", upgrade) == 401
        assert status("OPTIONS", "/invocations", preflight) in (200, 400)  # vLLM judges the origin
        assert status("GET", "/metrics", {"Authorization": "Bearer s3cret"}) == 200
        assert status("GET", "/metrics", {"Authorization": "Bearer other"}) == 401
        more = {("POST", "/later"), ("OPTIONS", "/metrics")}
        return {route for route in routes | more if status(*route) != 401}


def cores_of(ready, title):
    """For each process with this title: the cores of its first thread, and of any other."""
    family = psutil.Process(ready["pid"]).children(recursive=True)
    return [
        (each.cpu_affinity(), {core for t in each.threads() for core in os.sched_getaffinity(t.id)})
        for each in sorted(family, key=psutil.Process.name)
        if title in each.name()
    ]


def assert_bound(ready):
    cores = [node["cores"] for node in ready["fit"]["nodes"]]
    assert cores_of(ready, "Worker") == [(each[:1], set(each)) for each in cores]
    assert [first for first, _ in cores_of(ready, "Engine")] == [psutil.Process().cpu_affinity()]


def test_a_key_from_vllms_file_guards_and_a_killed_worker_is_a_failure(
    served, monkeypatch, real_prefix
):
    monkeypatch.delenv("VLLM_API_KEY")
    Path("options.yaml").write_text("api-key: s3cret\n")
    words = (MODEL, "--context=512", "--", "--config", "options.yaml")
    # As on Arm: libgomp cannot be bound again, so the engine is a fork and its worker is not.
    site = Venv(real_prefix).site_packages
    preloads = [*site.glob("vllm/libs/libtcmalloc*"), *site.glob("torch*/**/libgomp*")]
    monkeypatch.setenv("LD_PRELOAD", ":".join(map(str, preloads[:2])))
    anew = ["it gets another GOMP_CPU_AFFINITY, OMP_NUM_THREADS."]
    with served(*words, is_killed=True, anew=anew) as (ready, _):
        assert_bound(ready)
        assert open_routes(ready["url"].removesuffix("/v1")) == {("GET", "/health")}
        family = psutil.Process(ready["pid"]).children(recursive=True)
        max(family, key=lambda each: ("Worker" in each.name(), "Engine" in each.name())).kill()
    assert re.search(r"error: vLLM stopped.*\n.*died", Path("server.log").read_text())


def test_a_chat_model(served, forge, real_prefix):
    with served(MODEL, "--context=512") as (ready, probed):
        ask = [real_prefix / "bin/python", "-c", ASK, ready["url"], MODEL]
        assert "Paris" in subprocess.check_output(ask, text=True, env={"PATH": os.defpath})
        assert {check["status"] for check in probed["checks"]} == {"passed"}, probed
        assert (probed["offers"], probed["tokens_per_second"] > 0) == (["generation"], True)
        assert json.loads(forge("explain", "server.log", "--json").stdout) == {"findings": []}
        assert_bound(ready)
        assert "serve.key" in {check["name"] for check in probed["checks"]}
        assert open_routes(ready["url"].removesuffix("/v1")) == {("GET", "/health")}
    assert "error: Interrupted" not in Path("server.log").read_text()
    assert "Steps of decoding are replayed" in Path("server.log").read_text()
    assert (
        not {"triton", "cuda-bindings"} & records.installed(Venv(real_prefix).site_packages).keys()
    )


@pytest.mark.parametrize(
    ("model", "kind", "context"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embeddings", 256),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "reranking", 512),
        ("openai/whisper-tiny", "speech", 448),
    ],
)
def test_another_kind(served, model, kind, context):
    with served(model) as (ready, probed):
        assert (ready["kind"], ready["fit"]["context"]) == (kind, context)
        assert {"name": f"serve.{kind}", "status": "passed"}.items() <= next(
            check for check in probed["checks"] if kind in check["name"]
        ).items()


def test_a_hybrid_on_two_workers(served, real_prefix):
    known = tomli.loads((ROOT / "build_matrix/checks/models.toml").read_text())["checkpoints"]
    config = json.dumps(known["llama"]["config"] | known["qwen3_5"]["config"])
    env = {"PYTHONPATH": ROOT / "src/vllm_forge/smoke/scripts", "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([real_prefix / "bin/python", "-c", TINY, config], env=env, check=True)
    with served("tiny", "--", "-tp", "2") as (ready, _):
        assert (ready["fit"]["dtype"], len(ready["fit"]["nodes"])) == ("bfloat16", 2)
        assert_bound(ready)


def test_pydantics_reason_is_shown_before_loading(forge, real_prefix):
    words = (models.folder(models.SMALL), "--prefix", real_prefix, f"--port={free_port()}")
    done = forge("serve", *words, "--", "-tp", "3")
    assert (done.returncode, "must be divisible" in done.stderr) == (3, True), done.stderr
    assert "APIServer" not in done.stderr
