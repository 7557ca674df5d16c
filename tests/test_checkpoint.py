"""A model's weights, from safetensors headers and indexes."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import models
from support.models import AWQ, SMALL

from vllm_forge.errors import RequestError
from vllm_forge.serving import checkpoint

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
    (folder / checkpoint.INDEX).write_text(json.dumps(listed))


def test_only_what_vllm_loads_counts_and_in_the_dtype_that_it_runs_in(weights):
    folder = models.folder(SMALL | {"tie_word_embeddings": True})
    unused = dict.fromkeys(("lm_head.weight", "mtp.fc.weight", "h.0.attn.bias"), ("F32", 999))
    models.header(
        folder / "model.safetensors", EMBEDDING | unused | {"h.0.c_attn.bias": ("F32", 5)}
    )
    models.header(folder / "consolidated.safetensors", {"again": ("BF16", 1005)})
    assert weights() == 2010


def test_packed_weights_count_as_they_are_stored(weights):
    folder = models.folder(SMALL | AWQ)
    models.header(folder / "a.safetensors", EMBEDDING)
    models.header(folder / "b.safetensors", {"x.qweight": ("I32", 50), "x.scales": ("F32", 5)})
    index(folder, ["a.safetensors", "b.safetensors"], 1)
    assert weights() == 2220


def test_the_index_serves_while_shards_are_missing(weights):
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
