"""What `serve` refuses, and when it says Ready. A small real server stands in for vLLM."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
from support import models
from support.cann import write
from support.models import AWQ, CONFIGS, SMALL
from test_compile_cache import free_port

from vllm_forge.backends.cpu import schema
from vllm_forge.backends.cpu.checks import abilities
from vllm_forge.host.resources import free_memory

pytestmark = pytest.mark.slow
AVX2 = schema.targets()["cpu-x86"].variants[0]
VLLM = f"""#!{sys.executable}
import argparse, http.server, json, os, socketserver, ssl, sys
parser = argparse.ArgumentParser()
for name in ("--port", "--uds", "--ssl-certfile"):
    parser.add_argument(name)
given = parser.parse_known_args()[0]
json.dump({{"words": sys.argv, **os.environ}}, open("started.json", "w"))

class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_): pass
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = int(os.environ.get("STATUS", 200)) if self.path == "/v1/completions" else 404
        self.send_response(status)
        self.end_headers()
        numbers = {{"token_logprobs": [json.loads(os.environ.get("LOGPROB", "-1"))]}}
        answer = json.dumps({{"choices": [{{"text": "3", "logprobs": numbers}}]}})
        self.wfile.write(answer.encode() if status == 200 else b"engine died")
    do_GET = do_POST

if given.uds:
    server = socketserver.UnixStreamServer(given.uds, Handler)
else:
    server = socketserver.TCPServer(("127.0.0.1", int(given.port)), Handler)
if given.ssl_certfile:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(given.ssl_certfile)
    server.socket = context.wrap_socket(server.socket, server_side=True)
print("Application startup complete.", flush=True)
server.serve_forever()
"""


@pytest.fixture
def serve(forge):
    """Returns what `serve --json` prints first. The installation has only the avx2 kernels."""
    record = json.loads((Path(__file__).parent / "data/manifest-1.json").read_text())
    table = {name: row.model_dump() for name, row in abilities.usual(AVX2).items()}
    record["variants"] = [record["variants"][0] | {"name": "avx2", "abilities": table}]
    record |= {"target": "cpu-x86", "arch": "x86_64"}
    record["requires"]["cpu_flags"] = []
    write(Path("vllm-env/vllm-forge/manifest.json"), json.dumps(record))
    write(Path("vllm-env/lib/python3.12/site-packages/file"), "")
    write(Path("vllm-env/bin/python"), "#!/bin/sh\necho No vLLM to ask.; exit 1\n")
    write(Path("vllm-env/bin/vllm"), VLLM)

    def run(config, *words):
        argv = [*forge.command, "serve", models.folder(config), "--json", f"--port={free_port()}"]
        with subprocess.Popen([*argv, *words], stdout=subprocess.PIPE, text=True) as server:
            text = "".join(
                line or pytest.fail("no JSON") for line in iter(server.stdout.readline, "}\n")
            )
            if "error" not in (printed := json.loads(text + "}")):
                server.send_signal(signal.SIGTERM)
        assert (server.returncode == 0) == ("error" not in printed)
        return printed

    return run


def started():
    return json.loads(Path("started.json").read_text())


def option(name):
    return next((w.partition("=")[2] for w in started()["words"] if w.startswith(f"{name}=")), None)


def quantised(method, **more):
    return SMALL | {"quantization_config": {"quant_method": method, **more}}


@pytest.mark.parametrize(
    ("config", "words", "cause", "way_out"),
    [
        (SMALL | AWQ, (), "do not run AWQ", "--tuning on"),
        (quantised("gptq", bits=4), (), "do not run GPTQ", "FP8"),
        (quantised("fp8", weight_block_size=[128, 128]), (), "each block", "runs it"),
        (SMALL, ("--", "--enable-prompt-embeds"), "Prompt embeddings", "--tuning on"),
        (quantised("mxfp4"), (), "MXFP4", "runs it"),
        (quantised("bitsandbytes"), (), "need a GPU", "unquantised"),
        (SMALL | {"quantize": "w8a8"}, (), "Ascend", "unquantised"),
        (CONFIGS["qwen3_5-0_8b"], ("--dtype=float32",), "only bfloat16", "Use bfloat16"),
        (CONFIGS["gemma-2-2b"], ("--", "--dtype", "half"), "overflows", "float32 or bfloat16"),
        (SMALL, ("--", "--kv_cache_dtype=fp8"), "FP8 KV cache", "avx512"),
    ],
)
def test_what_cannot_run_is_refused_before_loading(serve, config, words, cause, way_out):
    found = serve(config, *words)
    assert (found["error"]["kind"], found["fit"]["runs"]) == ("host", False)
    assert (cause in found["error"]["message"], way_out in found["error"]["advice"]) == (True, True)
    assert not any(name in found["error"]["advice"] for name in ("AWQ", "GPTQ", "MXFP4"))
    assert not Path("started.json").exists()


def test_a_key_is_not_left_unchecked_by_grpc(serve):
    assert "gRPC" in serve(SMALL, "--", "--grpc", "--api-key", "s3cret")["error"]["message"]


def test_the_table_gives_the_dtype(serve):
    small = {"num_hidden_layers": 4, "vocab_size": 9, "max_position_embeddings": 512}
    assert serve(CONFIGS["qwen3_5-0_8b"]["text_config"] | small)["fit"]["dtype"] == "bfloat16"


def test_ready_waits_for_an_answer(serve, monkeypatch):
    assert "url" in serve(SMALL)
    monkeypatch.setenv("STATUS", "500")
    assert "answered 500: 'engine died'" in serve(SMALL)["error"]["message"]


@pytest.mark.parametrize("words", [("--uds", "socket"), ("--ssl-certfile", "server.pem")])
def test_the_first_request_reaches_a_socket_file_or_a_private_certificate(
    serve, monkeypatch, words
):
    trustme.CA().issue_cert("vllm.example").private_key_and_cert_chain_pem.write_to_path(
        "server.pem"
    )
    monkeypatch.setenv("STATUS", "400")
    assert "answered 400" in serve(SMALL, "--", *words)["error"]["message"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "unheard-of"}, ()),
        (SMALL, ("--quantization", "fp8")),
        (SMALL, ("--config", "options.yaml")),
        (SMALL, ("-pp", "2")),
        (SMALL, ("-dp", "2")),
    ],
)
def test_the_cache_is_always_bounded(serve, config, words):
    Path("options.yaml").write_text("max_model_len: 1K\nenforce-eager: true\n")
    assert "url" in serve(config, "--", *words)
    assert 0 < int(option("--kv-cache-memory-bytes")) < free_memory() / 2
    assert (option("--max-model-len") is None) == ("--config" in words)


@pytest.mark.parametrize(
    ("words", "is_eager"), [((), True), (("--compile=on",), False), (("--", "-O2"), False)]
)
def test_compiling_is_off_unless_it_is_asked_for(serve, words, is_eager):
    serve(SMALL, *words)
    assert ("--enforce-eager" in started()["words"]) == is_eager
    assert ("TORCHDYNAMO_DISABLE" in started()) == is_eager


def change_variant(**changes):
    stored = Path("vllm-env/vllm-forge/manifest.json")
    record = json.loads(stored.read_text())
    record["variants"][0] |= changes
    stored.write_text(json.dumps(record))


def test_an_earlier_tuned_wheel_runs_four_bits_but_not_in_experts(serve):
    change_variant(abilities={}, tuning=["products", "four-bit"])
    assert "url" in serve(SMALL | AWQ)
    refused = serve(CONFIGS["qwen3-30b-a3b"] | AWQ)["error"]
    assert (refused["kind"], "experts" in refused["message"]) == ("host", True)
    for words in (("--quantize", "int8"), ("--", "-q", "int4")):
        assert "cannot quantise" in serve(SMALL, *words)["error"]["message"]


def test_quantize_is_sized_like_vllms_own_option_and_never_chosen(serve):
    change_variant(abilities={name: row.model_dump() for name, row in models.TUNED.items()})
    whole = serve(SMALL)["fit"]["weights_bytes"]
    assert option("--quantization") is None
    ours = serve(SMALL, "--quantize", "int4")["fit"]
    assert (option("--quantization"), ours["dtype"]) == ("int4", "bfloat16")
    theirs = serve(SMALL, "--quantize", "int8", "--", "--quantization", "int4")["fit"]
    assert option("--quantization") is None
    assert ours["weights_bytes"] == theirs["weights_bytes"] < whole / 3
    assert "has awq weights" in serve(SMALL | AWQ, "--quantize", "int4")["error"]["message"]
    layers = free_memory() // 218_000_000  # about a parameter for each free byte
    refused = serve(SMALL | {"num_hidden_layers": layers, "num_key_value_heads": 1})
    assert "Use --quantize int4 or a smaller model" in refused["error"]["advice"]


def test_a_template_that_cannot_be_tried_gets_no_parser_and_the_options_are_named(serve, capfd):
    write(Path("model/chat_template.jinja"), "{{ tools }}<think>")
    serve(SMALL)
    said = capfd.readouterr().err
    assert ("--tool-call-parser NAME" in said, "--reasoning-parser NAME" in said) == (True, True)
    assert not any("parser" in word for word in started()["words"])


@pytest.mark.parametrize(
    ("words", "added"),
    [
        ((), ["--enable-auto-tool-choice", "--tool-call-parser=a", "--reasoning-parser=b"]),
        (("--tool_call_parser", "mine"), ["--reasoning-parser=b"]),
        (("--no-enable-auto-tool-choice", "--reasoning-parser", "none"), []),
    ],
)
def test_the_users_own_parsers_win(serve, words, added):
    answer = """'{"tools": "a", "reasoning": "b"}'"""
    python = f'#!/bin/sh\ncase "$1" in *try_parsers.py) echo {answer} > "$2";; *) exit 1;; esac\n'
    write(Path("vllm-env/bin/python"), python)
    write(Path("model/tokenizer_config.json"), '{"chat_template": "{{ tools }}"}')
    ours = serve(SMALL, "--", *words)["command"]
    assert [word for word in ours if word.startswith(("--enable", "--tool", "--reas"))] == added


@pytest.mark.parametrize("value", ["NaN", "null", "-Infinity"])
def test_ready_needs_finite_numbers(serve, monkeypatch, value):
    monkeypatch.setenv("LOGPROB", value)
    assert "gives NaN" in serve(SMALL)["error"]["message"]


@pytest.mark.parametrize("words", [("--dtype", "auto"), ("--config", "options.yaml")])
def test_the_dtype_that_was_sized_is_the_one_that_runs(serve, words):
    Path("options.yaml").write_text("dtype: auto")
    assert f"--dtype={serve(SMALL, '--', *words)['fit']['dtype']}" == started()["words"][-1]


def test_a_shortened_option_of_vllms_counts_too(serve):
    found = serve(SMALL, "--", "--dty", "bfloat16", "--tensor-parallel", "2")["fit"]
    assert (found["dtype"], found["tensor_parallel_size"]) == ("bfloat16", 2)
