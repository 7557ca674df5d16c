"""A model's weights, from safetensors headers and indexes."""

import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import models, tiny_vllm
from support.models import AWQ, SMALL

from vllm_forge.errors import RequestError
from vllm_forge.models import checkpoint, weight_files

EMBEDDING = {"model.embed_tokens.weight": ("BF16", 100, 10)}


@pytest.fixture
def weights(forge):
    def run(name="model"):
        found = json.loads(forge("fit", name, "--dtype=bfloat16", "--json").stdout)
        assert "weights_bytes" not in found["estimated"]
        return found["weights_bytes"]

    return run


def index(folder, shards, total):
    listed = {"metadata": {"total_size": total}, "weight_map": dict(enumerate(shards))}
    (folder / weight_files.INDEX).write_text(json.dumps(listed))


def test_only_what_vllm_loads_counts_and_in_the_dtype_that_it_runs_in(weights):
    folder = models.folder(SMALL | {"tie_word_embeddings": True})
    unused = dict.fromkeys(("lm_head.weight", "mtp.fc.weight", "h.0.attn.bias"), ("F32", 999))
    models.header(
        folder / "model.safetensors", EMBEDDING | unused | {"h.0.c_attn.bias": ("F32", 5)}
    )
    assert weights() == 2010
    models.header(folder / "consolidated.safetensors", {"again": ("BF16", 1005)})
    assert weights() == 2010


def test_packed_weights_count_as_they_are_stored(weights):
    folder = models.folder(SMALL | AWQ)
    models.header(folder / "a.safetensors", EMBEDDING)
    models.header(folder / "b.safetensors", {"x.qweight": ("I32", 50), "x.scales": ("F32", 5)})
    index(folder, ["a.safetensors", "b.safetensors"], 1)
    assert weights() == 2220


def test_the_index_serves_before_any_shard_is_there(weights):
    index(models.folder(SMALL | {"torch_dtype": "float32"}), ["absent.safetensors"], 4000)
    assert weights() == 2000


@pytest.mark.parametrize(
    ("content", "named"),
    [(b"version https://git-lfs", "git lfs pull"), (b"", "header"), (b"<!DOCTYPE html>", "header")],
)
def test_a_file_that_is_not_the_weights_is_named(forge, content, named):
    (models.folder(SMALL) / "model.safetensors").write_bytes(content)
    done = forge("fit", "model")
    assert (done.returncode, named in done.stderr) == (2, True)


def shard(folder, number, total=2):
    models.header(path := folder / f"model-{number:05}-of-{total:05}.safetensors", EMBEDDING)
    return path


def cut_archive(folder):
    with zipfile.ZipFile(path := folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("data", "0" * 999)
    os.truncate(path, 500)


def with_pointer(folder):
    shard(folder, 1)
    shard(folder, 2).write_text("version https://git-lfs")


HALVES = {
    "lacks 29 of the model's 30": lambda folder: shard(folder, 1, 30),
    "such as model-00001-of-00002": lambda folder: shard(folder, 0),
    "such as b.safetensors": lambda f: index(f, [shard(f, 1).name, "b.safetensors"], 9),
    "such as pytorch_model-2-of-2": lambda folder: (folder / "pytorch_model-1-of-2.bin").touch(),
    "safetensors is cut short": lambda folder: os.truncate(shard(folder, 1, 1), 1000),
    "bin is cut short": cut_archive,
    "is a link to": lambda folder: (folder / "model.safetensors").symlink_to("../../blobs/a"),
    "git lfs pull": with_pointer,
}


@pytest.mark.parametrize("named", HALVES)
@pytest.mark.parametrize("config", [SMALL | AWQ, SMALL | {"quantize": "w8a8"}], ids=["awq", "npu"])
def test_half_a_model_is_refused(forge, named, config):
    HALVES[named](models.folder(config))
    done = forge("fit", "model")
    assert (done.returncode, named in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("name", "files", "named"),
    [
        ("m/q4.gguf", ["m/q4.gguf"], "GGUF"),
        ("m", ["m/q4.GGUF", "m/config.json"], "GGUF"),
        ("m", ["m/adapter_config.json", "m/adapter_model.safetensors"], "--lora-modules"),
        ("models--a--b", ["models--a--b/snapshots/1/config.json"], "as in a/b,"),
        ("hub", ["hub/models--a--b/refs/main"], "as in a/b,"),
    ],
)
def test_something_else_than_a_model_is_named(forge, name, files, named):
    tiny_vllm.write(Path(), dict.fromkeys(files, "{}"))
    done = forge("fit", name)
    assert (done.returncode, named in done.stderr) == (2, True), done.stderr


def test_other_things_beside_whole_weights_do_no_harm(weights):
    tiny_vllm.write(
        folder := models.folder(SMALL), dict.fromkeys(("a.gguf", "._a.safetensors"), "")
    )
    (folder / "pytorch_model.bin").write_text("version https://git-lfs")
    shard(folder, 0), shard(folder, 1)
    assert weights() == 2000


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["F32", "I8"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), inner)
    ),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(JSON)
def test_any_header_is_read_or_refused(value):
    text = json.dumps(value).encode()
    Path("f").write_bytes(len(text).to_bytes(8, "little") + text)
    with suppress(RequestError):
        assert all(min(t.shape, default=0) >= 0 for t in checkpoint.read_header(Path("f")).values())
