"""From a real result to a chat reply, with no compiler on PATH."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from test_compile_cache import free_port
from test_real_wheel import RESULT

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK = """
import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], api_key="s3cret")
question = {"role": "user", "content": "What is the capital of France?"}
reply = client.chat.completions.create(model=sys.argv[2], messages=[question], temperature=0)
print(reply.choices[0].message.content)
"""


def test_install_serve_and_probe(forge, monkeypatch, tmp_path):
    assert forge("install", RESULT).returncode == 0
    Path("bin").mkdir()
    Path("bin/lscpu").symlink_to(shutil.which("lscpu"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    argv = [*forge.command, "serve", MODEL, f"--port={free_port()}", "--context=512", "--json"]
    with (
        Path("server.log").open("w") as log,
        subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            lines = iter(server.stdout.readline, "}\n")
            text = "".join(line or pytest.fail(Path("server.log").read_text()) for line in lines)
            url = json.loads(text + "}")["url"]
            ask = ["vllm-env/bin/python", "-c", ASK, url, MODEL]
            assert "Paris" in subprocess.check_output(ask, text=True, env={"PATH": os.defpath})
            probed = json.loads(forge("probe", url, "--json").stdout)
            assert {check["status"] for check in probed["checks"]} == {"passed"}, probed
            assert probed["tokens_per_second"] > 0
            assert json.loads(forge("explain", "server.log", "--json").stdout) == {"findings": []}
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.wait(), server.stdout.read()) == (130, "")
    assert "s3cret" not in Path("server.log").read_text()
