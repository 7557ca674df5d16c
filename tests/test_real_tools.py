"""Tools and reasoning without options, with a real vLLM."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tomli
from conftest import ROOT
from test_real_serving import served  # noqa: F401

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]

ASK = """
import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], api_key="s3cret")
city = {"type": "string", "enum": ["Oslo"]}
shape = {"type": "object", "properties": {"city": city}, "required": ["city"]}
shape["additionalProperties"] = False
function = {"name": "weather", "parameters": shape, "strict": True}
options = {
    "model": "qwen3",
    "messages": [{"role": "user", "content": "Is it cold?"}],
    "tools": [{"type": "function", "function": function}],
    "temperature": 0,
    "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
}
assert client.chat.completions.create(**options, max_tokens=2).choices
reply = client.chat.completions.create(**options, tool_choice="required", parallel_tool_calls=False)
print(reply.choices[0].message.tool_calls[0].function.model_dump_json())
"""


def test_each_family_gets_its_parsers_and_a_client_gets_a_call(served, real_prefix):  # noqa: F811
    known = tomli.loads((ROOT / "build_matrix/checks/models.toml").read_text())["checkpoints"]
    config = json.dumps(known["llama"]["config"] | {"max_position_embeddings": 512})
    env = {"PYTHONPATH": ROOT / "src/vllm_forge/smoke/scripts", "PYTHONDONTWRITEBYTECODE": "1"}
    python, script = real_prefix / "bin/python", "src/vllm_forge/serving/scripts/try_parsers.py"
    maker = [python, ROOT / "tests/support/chat_families.py", ROOT / script, config]
    subprocess.run(maker, env=env | {"PATH": os.defpath}, check=True)
    assert json.loads(Path("parsers.json").read_text()) == {
        "qwen3": ["hermes", "qwen3", None],
        "qwen3-instruct": ["hermes", None, None],
        "qwen3-coder": ["qwen3_xml", None, None],
        "mistral": ["mistral", None, None],
        "glm": ["glm47", "glm47", None],
        "deepseek-r1": [None, "deepseek_r1", None],
        "llama": [None, None, "llama3_json"],
        "unheard-of": [None, None, None],
    }
    # A model with random weights would write spaces without end.
    tight = json.dumps({"backend": "xgrammar", "disable_any_whitespace": True})
    with served("qwen3", "--", "--structured-outputs-config", tight) as (ready, probed):
        assert {"--tool-call-parser=hermes", "--reasoning-parser=qwen3"} <= {*ready["command"]}
        passed = {check["name"] for check in probed["checks"] if check["status"] == "passed"}
        assert {"serve.tools", "serve.json_schema"} <= passed, probed
        call = json.loads(subprocess.check_output([python, "-c", ASK, ready["url"]], env={}))
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
    assert "read with the parser hermes" in Path("server.log").read_text()
