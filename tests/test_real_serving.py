"""From a real result to a reply of each kind, with no compiler on PATH."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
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
    def run(*words):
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
                probed = forge("probe", ready["url"], "--json")
                assert probed.returncode == 0, probed.stderr
                yield ready, json.loads(probed.stdout)
            finally:
                server.send_signal(signal.SIGTERM)
            assert (server.wait(), server.stdout.read()) == (130, "")
        assert "s3cret" not in Path("server.log").read_text()

    return run


def test_a_chat_model(served, forge, real_prefix):
    with served(MODEL, "--context=512") as (ready, probed):
        ask = [real_prefix / "bin/python", "-c", ASK, ready["url"], MODEL]
        assert "Paris" in subprocess.check_output(ask, text=True, env={"PATH": os.defpath})
        assert {check["status"] for check in probed["checks"]} == {"passed"}, probed
        assert (probed["offers"], probed["tokens_per_second"] > 0) == (["generation"], True)
        assert json.loads(forge("explain", "server.log", "--json").stdout) == {"findings": []}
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


def test_pydantics_reason_is_shown_before_loading(forge, real_prefix):
    words = (models.folder(models.SMALL), "--prefix", real_prefix, f"--port={free_port()}")
    done = forge("serve", *words, "--", "-tp", "3")
    assert (done.returncode, "must be divisible" in done.stderr) == (3, True), done.stderr
    assert "APIServer" not in done.stderr
