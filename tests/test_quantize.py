"""What a wheel with our kernels for quantised weights runs, and the memory that they take."""

import json
from dataclasses import replace

import pytest
from support import models
from support.models import CONFIGS, LLAMA_8B, TUNED
from test_fit import GIB, SMOL, machine

from vllm_forge.backends import hosts

EXPERTS = CONFIGS["qwen3-30b-a3b"]
NEW_ROWS = ("quantize", "auto-round", "nvfp4", "other-experts")
EARLIER = {name: row for name, row in TUNED.items() if name not in NEW_ROWS}


@pytest.fixture
def fit(forge, monkeypatch):
    def run(config, *words, gib=23, table=TUNED, as_text=False):
        here = replace(machine(gib), abilities=table, widened=("bfloat16", "float16"))
        monkeypatch.setattr(hosts, "machine", lambda *_: here)
        done = forge("fit", models.folder(config), *words, *["--json"] * (not as_text))
        assert done.returncode == 0, done.stderr
        return done.stdout if as_text else json.loads(done.stdout)

    return run


def compressed(inputs=None, **weights):
    group = {"weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


@pytest.mark.parametrize(
    ("stated", "earlier_dense", "earlier_experts"),
    [
        (GPTQ, True, True),
        (compressed(num_bits=4, type="int", group_size=32, symmetric=False), True, True),
        (compressed({"num_bits": 8}, num_bits=8, type="int"), True, None),
        ({"quant_method": "auto-round", "bits": 4}, None, False),
        ({"quant_method": "fp8"}, None, None),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, True, None),
        ({"quant_method": "mxfp4"}, None, True),
        (compressed(num_bits=4, type="float", group_size=32), None, None),
        (compressed(num_bits=4, type="float", group_size=16), False, False),
        (NVFP4, False, False),
    ],
)
def test_each_format_runs_and_an_earlier_table_promises_no_more(
    fit, stated, earlier_dense, earlier_experts
):
    for config, earlier in ((LLAMA_8B, earlier_dense), (EXPERTS, earlier_experts)):
        quantised = config | {"quantization_config": stated}
        found = fit(quantised)
        assert (found["runs"], found["weights_bytes"] < 1.2 * found["parameters"]) == (True, True)
        assert fit(quantised, table=EARLIER)["runs"] is earlier


@pytest.mark.parametrize(
    ("stated", "row"),
    [
        ({"quant_method": "auto-round", "bits": 4}, "four-bit-experts"),
        ({"quant_method": "gptq", "bits": 4}, "four-bit-experts"),
    ],
)
def test_experts_need_their_own_row(fit, stated, row):
    table = TUNED | {row: TUNED[row].model_copy(update={"runs": False})}
    assert fit(LLAMA_8B | {"quantization_config": stated}, table=table)["runs"]
    assert row in fit(EXPERTS | {"quantization_config": stated}, table=table)["reason"]


@pytest.mark.parametrize(
    "stated", [{"quant_method": "auto-round", "bits": 2}, NVFP4 | {"quant_algo": "NVFP4_AWQ"}]
)
def test_a_relative_of_a_format_is_not_promised(fit, stated):
    assert fit(LLAMA_8B | {"quantization_config": stated})["runs"] is None


def test_nvfp4_takes_five_bits(fit):
    found, kept = fit(LLAMA_8B | {"quantization_config": NVFP4}), 2 * 128256 * 4096
    packed = (found["parameters"] - kept) * 5 / 8
    assert found["weights_bytes"] == pytest.approx(packed + 2 * kept)


@pytest.mark.parametrize(
    ("changes", "words"), [({"quantization_config": GPTQ}, ()), ({}, ("--quantize=int4",))]
)
def test_thirty_billion_parameters_fit_in_23_gib(fit, changes, words):
    found = fit(EXPERTS | changes, *words)
    assert (found["runs"], found["fits"], found["context"] > 8192) == (True, True, True)
    assert found["weights_bytes"] == pytest.approx(16 * GIB, rel=0.05)


@pytest.mark.parametrize(("mode", "bits"), [("int8", 8.5), ("int4", 4.5)])
@pytest.mark.parametrize(("config", "copies"), [(LLAMA_8B, 2), (SMOL, 1)])
def test_the_embedding_stays_and_the_output_layer_takes_int8(fit, config, copies, mode, bits):
    found = fit(config | {"torch_dtype": "float32"}, "--quantize", mode)
    embedding = config["vocab_size"] * config["hidden_size"]
    layers = found["parameters"] - copies * embedding
    assert found["weights_bytes"] == (layers * bits + embedding * (16 + 8.5)) / 8
    assert (found["dtype"], found["quantize"]) == ("bfloat16", mode)


def test_the_layer_that_is_being_converted_has_to_fit(fit):
    one = EXPERTS | {"num_hidden_layers": 1, "num_experts": 1024}  # 9 GiB in 16 bits
    tight, roomy = (fit(one, "--quantize=int4", gib=gib) for gib in (12, 20))
    assert (tight["fits"], roomy["fits"]) == (False, True)
    assert tight["peak_bytes"] > tight["weights_bytes"] + 9 * GIB


def test_it_is_offered_only_where_it_helps(fit):
    def offered(*words, **options):
        return fit(LLAMA_8B, *words, **options)["fits_with_quantize"]

    assert [offered(gib=gib) for gib in (4, 11, 16, 64)] == [[], ["int4"], ["int8", "int4"], []]
    assert offered("--quantize=int8", gib=11) == ["int4"]
    assert offered(gib=16, table=EARLIER) == offered("--dtype=float32", gib=16) == []
    assert "would fit with --quantize int8 or int4" in fit(LLAMA_8B, gib=16, as_text=True)


def test_a_gguf_file_leads_to_it(forge, tmp_path):
    (tmp_path / "model.gguf").touch()
    assert "--quantize int4" in forge("fit", "model.gguf").stderr
