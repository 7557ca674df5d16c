"""A real wheel gives no wrong numbers without a word. FORGE_TEST_ALL=1 tries every tiny model."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tomli
from conftest import REAL_RESULT, ROOT
from support.wheels import repack
from test_compile_cache import free_port

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]

TABLE = tomli.loads((ROOT / "build_matrix/checks/models.toml").read_text())
EVERY = [name for name, case in TABLE["cases"].items() if "format" in case or "engine" not in case]
EVERY += ["gemma3", "lfm2", "embeddings", "reranking", "vision", "speech"]
WHOLE = EVERY if os.environ.get("FORGE_TEST_ALL") else ["four-bit-experts"]
CHANGE = """
import re, sys, torch
from safetensors.torch import load_file, save_file
tensors = load_file(path := sys.argv[1] + "/model.safetensors")
chosen = [name for name in tensors if re.search(sys.argv[2], name)]
assert chosen, list(tensors)
for name in chosen:
    tensors[name].fill_(torch.nan) if sys.argv[3:] else tensors.pop(name)
save_file(tensors, path + ".new", {"format": "pt"})
__import__("os").replace(path + ".new", path)
"""
LIMITS = """
import torch, vllm
from vllm.model_executor.kernels.linear import CPUWNA16LinearKernel, MPLinearLayerConfig
from vllm.scalar_type import scalar_types
for inputs, dtype in ((384, torch.bfloat16), (192, torch.bfloat16), (384, torch.float32)):
    layer = MPLinearLayerConfig((384, 256), (inputs, 256), scalar_types.uint4b8, dtype, 128, False)
    try:
        print("answer:", CPUWNA16LinearKernel.can_implement(layer)[0])
    except ValueError as error:
        print("answer:", error)
"""
CACHES = """
import torch, vllm.envs
from torch._dynamo.utils import counters
torch.compile(lambda x: x.softmax(-1) * 2)(torch.ones(3, 99))
print(counters["inductor"]["fxgraph_cache_hit"], vllm.envs.compile_factors())
"""


def config_of(name):
    row = TABLE["checkpoints"][name]
    return (config_of(row["base"]) if "base" in row else {}) | row.get("config", {})


@pytest.fixture
def python(real_prefix):
    def run(*words, **variables):
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | variables
        env["PATH"] = f"{real_prefix}/bin:{os.defpath}"
        return subprocess.check_output([real_prefix / "bin/python", *words], env=env, text=True)

    return run


@pytest.fixture
def tiny_model(python):
    def make(name, **changes):
        case = {"task": "generate", "format": None, "checkpoint": name} | TABLE["cases"][name]
        case["architecture"] = TABLE["checkpoints"][case["checkpoint"]]["architecture"]
        case["config"] = config_of(case["checkpoint"]) | changes
        scripts = str(ROOT / "src/vllm_forge/smoke/scripts")
        python(ROOT / "tests/support/tiny_models.py", json.dumps({name: case}), PYTHONPATH=scripts)
        return name

    return make


@pytest.fixture
def serve(forge, real_prefix):
    return lambda *words: forge("serve", "--prefix", real_prefix, f"--port={free_port()}", *words)


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_checkpoint_is_not_refused(forge, real_prefix, tiny_model, name):
    done = forge("fit", tiny_model(name), "--prefix", real_prefix)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "dropped", "named"),
    [
        ("awq", r"layers\.1\.mlp\.down_proj\.scales", "down_proj.scales."),
        ("qwen3-moe", r"layers\.1\..*experts\.2\.up_proj", "an expert of"),
    ],
)
def test_a_tensor_that_the_checkpoint_lacks_is_named(
    serve, python, tiny_model, name, dropped, named
):
    python("-c", CHANGE, tiny_model(name), dropped)
    done = serve(name)
    assert (done.returncode, named in done.stderr, "APIServer" in done.stderr) == (2, True, False)


def test_a_model_that_gives_nan_is_never_ready(serve, python, tiny_model):
    python("-c", CHANGE, tiny_model("gptq"), r"down_proj\.scales", "nan")
    done = serve("gptq", "--", "--dtype", "auto")
    assert (done.returncode, done.stdout) == (3, "")
    assert "did not answer its first request" in done.stderr


def test_a_group_is_never_split_and_float32_is_refused(serve, python, tiny_model):
    done = serve(tiny_model("gptq", intermediate_size=384), "--", "-tp", "2")
    assert (done.returncode, "would split a group of 128" in done.stderr) == (3, True)
    _, whole, split, wide = python("-c", LIMITS).split("answer: ")
    assert (whole, "splits a group" in split, "--dtype bfloat16" in wide) == ("True\n", True, True)


def test_code_that_was_compiled_for_other_vectors_is_not_used(python):
    def run(vectors):
        shared = {"TORCHINDUCTOR_CACHE_DIR": str(Path("shared").absolute())}
        said = python("-c", CACHES, **shared, ATEN_CPU_CAPABILITY=vectors).splitlines()[-1]
        return said.split(maxsplit=1)

    first, other, again = map(run, ("default", "avx2", "default"))
    assert [first[0], other[0], again[0]] == ["0", "0", "1"]
    assert first[1] == again[1] != other[1]


def test_compare_finds_changed_numbers(forge_process):
    def edit(files):
        name = "vllm/model_executor/layers/logits_processor.py"
        files[name] = files[name].replace(b"self.scale = scale", b"self.scale = 1.01 * scale")

    other = repack(next(REAL_RESULT.glob("vllm-*.whl")), Path(), edit)
    words = ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--fail-on", "answers", "--json")
    done = forge_process("compare", REAL_RESULT, other, *words)
    found = json.loads(done.stdout)
    assert (done.returncode, found["answers"]["changed"], len(found["speed"])) == (6, True, 3)
