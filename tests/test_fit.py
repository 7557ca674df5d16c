import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.loopback import Server
from support.models import ARCHITECTURES, AWQ, CONFIGS, LLAMA_8B

from vllm_forge.errors import RequestError
from vllm_forge.host.numa import Node
from vllm_forge.models import formats, hubs, layouts, support
from vllm_forge.models.config import BYTES, Section, UnknownShape
from vllm_forge.models.fit import Overrides, choose
from vllm_forge.models.machine import Machine
from vllm_forge.models.model import Model, Weights

GIB = 1 << 30
SMOL = LLAMA_8B | {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3}
SMOL |= {"vocab_size": 49152, "tie_word_embeddings": True}


def described(values, **changes):
    config = Section(values)
    layout, packed = replace(layouts.estimate(config), **changes), formats.of(config)
    weights = packed.estimate(layout) if packed else Weights(layout.parameters)
    return Model(layout, weights, config.dtype, group=packed.group if packed else 0)


def fitted(values, here, overrides=None, **changes):
    config = Section(values)
    usable = support.decide(config, formats.of(config), (), here, None, lambda _: None).dtypes
    return choose(described(values, **changes), here, usable, overrides or Overrides())


def test_each_formula_gives_the_true_sizes_and_other_layouts_get_none():
    covered = set()
    for name, config in CONFIGS.items():
        kind, true = Section(config).text.word("model_type"), ARCHITECTURES[name]
        if kind not in layouts.KNOWN or config["model_type"] == "llava":
            with pytest.raises(UnknownShape):
                layouts.estimate(Section(config))
            continue
        found = layouts.estimate(Section(config))
        assert found.parameters == pytest.approx(true["parameters"], rel=0.01), name
        assert found.kv_values == true["kv_values"], name
        covered.add(kind)
    assert covered == layouts.KNOWN.keys()


@pytest.mark.parametrize(
    ("name", "changes", "true_bytes"),
    [
        ("qwen2-0_5b", AWQ, 458_314_496),
        ("gpt-oss-20b", {"quantization_config": {"quant_method": "mxfp4"}}, 13_761_264_768),
        ("llama-3-8b", {"quantize": "w8a8"}, 9_081_200_640),
    ],
)
def test_only_the_quantised_parts_shrink(name, changes, true_bytes):
    found = described(CONFIGS[name] | changes).weights.bytes_in("bfloat16")
    assert found == pytest.approx(true_bytes, rel=0.01)


def test_whole_numbers_may_have_a_point():
    pointed = {key: float(value) if type(value) is int else value for key, value in SMOL.items()}
    assert described(pointed) == described(SMOL)


def machine(*gib, native=()):
    nodes = [Node(n, (2 * n, 2 * n + 1), size * GIB) for n, size in enumerate(gib)]
    return Machine("it", False, native, tuple(BYTES), nodes, sum(gib) * GIB)


@pytest.mark.parametrize(
    ("changes", "here", "dtype", "workers"),
    [
        ({}, machine(64), "float32", 1),
        ({}, machine(24), "bfloat16", 1),
        ({}, machine(64, native=("bfloat16",)), "bfloat16", 1),
        ({}, machine(64, native=("float16",)), "float16", 1),
        ({"model_type": "gemma2"}, machine(64, native=("float16",)), "float32", 1),
        (AWQ, machine(12), "bfloat16", 1),
        ({}, machine(32, 32, 32), "float32", 2),
        (SMOL, machine(32, 32), "float32", 1),
        (AWQ, machine(32, 32, 32, 32), "bfloat16", 4),
        (AWQ | {"intermediate_size": 86 * 128}, machine(32, 32, 32, 32), "bfloat16", 2),
    ],
)
def test_the_fastest_that_fits_is_chosen(changes, here, dtype, workers):
    found = fitted(LLAMA_8B | changes, here)
    assert (found.fits, found.dtype, len(found.placement.nodes), found.context) == (
        True,
        dtype,
        workers,
        8192,
    )


def test_a_machine_that_widens_at_no_cost_keeps_the_stored_dtype():
    here = replace(machine(64), widened=("bfloat16", "float16"))
    for stored in BYTES:
        assert fitted(SMOL | {"torch_dtype": stored}, here).dtype == stored
    copied = fitted(SMOL, machine(64), Overrides(dtype="bfloat16")).peak_bytes
    assert copied - fitted(SMOL, here, Overrides(dtype="bfloat16")).peak_bytes == 49152 * 576 * 2


def test_what_does_not_fit_says_what_would():
    long = LLAMA_8B | {"max_position_embeddings": 1 << 20}
    assert (fitted(long, machine(12)).fits, fitted(long, machine(12)).max_context) == (False, 0)
    longest = fitted(long, machine(24)).max_context
    assert fitted(long, machine(24), Overrides(context=longest)).fits
    assert not fitted(long, machine(24), Overrides(context=longest + 1)).fits
    assert not fitted(long, machine(24), Overrides(dtype="float32")).fits
    assert fitted(long, machine(24), chunked=False).max_context < longest


def test_an_encoder_needs_no_cache_and_a_state_space_model_needs_its_states():
    assert fitted(SMOL, machine(8), kv_values=0).kv_cache_bytes == 0
    assert not fitted(SMOL, machine(1), kv_values=0).fits
    assert fitted(SMOL, machine(8), kv_values=0, state_values=1000).kv_cache_bytes == 8 * 4000


@given(st.integers(1, 200), st.none() | st.integers(1, 8192))
def test_what_fits_leaves_memory_free_and_holds_one_request(gib, context):
    found = fitted(LLAMA_8B, machine(gib), Overrides(context=context))
    assert found.fits or gib < 24
    if found.fits:
        assert found.peak_bytes <= 0.9 * gib * GIB
        assert found.kv_cache_bytes > found.context * found.kv_bytes_per_token


def test_the_cache_is_for_a_number_of_users_and_one_whole_context():
    usual, more = (fitted(SMOL, machine(64), Overrides(users=n)) for n in (None, 50))
    assert (usual.users, more.users, usual.tokens_per_user) == (8, 50, 4096)
    assert usual.kv_cache_bytes == pytest.approx(8 * 4096 * usual.kv_bytes_per_token, rel=0.05)
    alone = fitted(SMOL | {"max_position_embeddings": 65536}, machine(64), Overrides(users=1))
    assert (alone.context, alone.kv_cache_bytes > 65536 * alone.kv_bytes_per_token) == (65536, True)
    assert (fitted(SMOL, machine(4)).fits, fitted(SMOL, machine(4)).users < 8) == (True, True)
    assert not fitted(SMOL, machine(4), Overrides(users=50)).fits


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
KEYS = sorted({"layer_types", "rope_scaling", "quantize", *AWQ}.union(*CONFIGS.values()))


@given(st.sampled_from(list(CONFIGS)), st.dictionaries(st.sampled_from(KEYS), ANY, max_size=3))
def test_any_config_gives_sizes_or_a_clear_error(name, changes):
    with suppress(RequestError):
        assert fitted(CONFIGS[name] | changes, machine(8)).weights_bytes > 0
    unread = {f"x_{key}": value for key, value in changes.items()}
    assert fitted(LLAMA_8B | unread, machine(8)) == fitted(LLAMA_8B, machine(8))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder(either, encoding):
    Path("我的 model").mkdir()
    Path("我的 model/config.json").write_text(json.dumps(SMOL | {"auto_map": {}}), encoding)
    found = json.loads(either("fit", "我的 model", "--dtype", "bfloat16", "--json").stdout)
    assert (found["kv_bytes_per_token"], found["remote_code"]) == (23040, True)
    assert found["weights_bytes"] == pytest.approx(269e6, rel=0.01)
    assert (found["runs"], found["reason"], "weights_bytes" in found["estimated"]) == (
        True,
        None,
        True,
    )


@pytest.mark.parametrize(
    ("text", "named"), [("version https://git-lfs", "not JSON"), ("{}", "model_type")]
)
def test_a_bad_config_is_named(forge, text, named):
    Path("config.json").write_text(text)
    done = forge("fit", ".")
    assert (done.returncode, named in done.stderr) == (2, True)


def test_an_unknown_layout_gets_only_what_its_checkpoint_says(forge):
    folder = models.folder(CONFIGS["jamba-mini"] | {"dtype": "bfloat16"})
    models.header(folder / "model.safetensors", {"all": ("BF16", GIB)})
    done = forge("fit", folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert all(part in done.stderr for part in ("'jamba'", "2.00 GiB", "Run `install`"))


def test_a_model_on_modelscope(forge_process, server, monkeypatch, tmp_path):
    body = json.dumps(SMOL).encode()
    row = {"Path": "config.json", "Sha256": hashlib.sha256(body).hexdigest(), "Size": len(body)}
    listing = json.dumps({"Data": {"Files": [row]}}).encode()
    for route, content in (("repo/files", listing), ("repo", body)):
        server.routes[f"/api/v1/models/a/b/{route}"] = file = tmp_path / route.replace("/", "-")
        file.write_bytes(content)
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    for name in ("MODELSCOPE_CACHE", "MODELSCOPE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    done = forge_process("fit", "a/b", "--hub", "modelscope", "--json")
    assert json.loads(done.stdout)["model_max_context"] == 8192, done.stderr
    done = forge_process("fit", "a/absent", "--hub", "modelscope")
    assert (done.returncode, "often differ" in done.stderr) == (4, True), done.stderr


def test_a_model_that_hugging_face_does_not_give(forge_process, server, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_FORGE_MODEL_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    assert forge_process("fit", "a/b", "--offline").returncode == 4
    assert server.requests == []
    assert forge_process("fit", "a/b").returncode == 4
    assert "/a/b/resolve/main/config.json" in [path for path, _ in server.requests]


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (403, None, "refuses a/b (403)"),
        (404, None, "answered 404"),
        (429, None, "limits your requests"),
        (401, "GatedRepo", "Set HF_TOKEN"),
    ],
)
def test_a_hubs_answer_is_not_called_a_broken_network(
    forge_process, tmp_path, monkeypatch, status, code, said
):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            for name, value in (("X-Error-Code", code), ("Retry-After", 0), ("Content-Length", 0)):
                self.send_header(name, value)
            self.end_headers()

        do_HEAD = do_GET

    with Server(tmp_path / "hub", Refusing) as hub:
        monkeypatch.setenv("VLLM_FORGE_MODEL_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        done = forge_process("fit", "a/b")
    assert (done.returncode, said in done.stderr, "proxy" in done.stderr) == (4, True, False), done


@pytest.fixture
def verdict(forge):
    def run(config, **files):
        for name, values in files.items():
            (models.folder(config) / f"{name}.json").write_text(json.dumps(values))
        done = forge("fit", models.folder(config), "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_format_in_a_file_of_its_own(verdict):
    large = {"hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64}
    large |= {"moe_intermediate_size": 1536, "intermediate_size": 12288}
    stated = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    found = verdict(CONFIGS["qwen3-30b-a3b"] | large, hf_quant_config=stated)
    assert found["weights_bytes"] == pytest.approx(149e9 if found["runs"] else 134e9, rel=0.01)


def test_a_format_that_only_an_old_file_or_the_tensors_show(verdict):
    models.header(Path("model/model.safetensors"), {"layers.0.up_proj.qweight": ("I32", 9)})
    assert "config.json does not say so" in verdict(SMOL)["reason"]
    assert "--quantization gptq" in verdict(SMOL, quantize_config={"bits": 4})["reason"]


def groups(*bits):
    listed = {f"g{each}": {"weights": {"num_bits": each, "type": "int"}} for each in bits}
    return {"quant_method": "compressed-tensors", "config_groups": listed}


@pytest.mark.parametrize(
    ("name", "stated", "runs"),
    [
        ("llama-3-8b", {"quant_method": "gptq", "bits": 4, "desc_act": False}, True),
        ("llama-3-8b", {"quant_method": "awq", "bits": 4, "version": "GEMM"}, True),
        ("llama-3-8b", groups(4), True),
        ("llama-3-8b", groups(4, 8), None),
        ("llama-3-8b", {"quant_method": "gptq", "bits": 3}, None),
        ("llama-3-8b", {"quant_method": "gptq", "bits": 4, "desc_act": True}, None),
        ("llama-3-8b", {"quant_method": "gptq_marlin_24", "bits": 4}, None),
        ("llama-3-8b", {"quant_method": "awq", "bits": 4, "version": "gemv"}, None),
    ],
)
def test_a_formats_name_alone_is_no_yes(verdict, name, stated, runs):
    assert verdict(CONFIGS[name] | {"quantization_config": stated})["runs"] is runs


def test_a_model_that_cannot_run_needs_no_sizes(verdict, forge):
    found = verdict(
        {"model_type": "unheard-of", "quantization_config": {"quant_method": "bitsandbytes"}}
    )
    assert found.keys() == verdict(SMOL | {"quantize": "w8a8"}).keys()
    assert (found["runs"], found["fits"]) == (False, None)
    assert forge("fit", "model").stdout.splitlines()[-1].startswith("It does not run.")


def test_the_advice_for_a_gated_model_gets_the_token_to_the_hub(forge, tmp_path, monkeypatch):
    class Gated(BaseHTTPRequestHandler):
        def do_HEAD(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    tokens = []
    with Server(tmp_path / "hub", Gated) as hub:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_TOKEN", "hf_mine")
        monkeypatch.setenv("VLLM_FORGE_MODEL_ENDPOINT", hub.url)
        assert "mirror" not in forge("fit", "a/b").stderr
        monkeypatch.setattr(hubs, "mirrors", lambda: {"tuna": {"model_endpoint": hub.url}})
        assert "leave out the mirror" in forge("fit", "a/b").stderr
    assert tokens == ["Bearer hf_mine", None]
