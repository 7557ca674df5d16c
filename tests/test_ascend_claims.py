"""What an Ascend result says that it runs, and what `fit` makes of that and of the cards."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cann as stand_in
from support import models
from support.listed import listed_stack
from support.models import AWQ, LLAMA_8B
from test_fit import GIB, fitted

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.host import hardware
from vllm_forge.backends.ascend.releases import claims
from vllm_forge.host.numa import Node
from vllm_forge.models import support
from vllm_forge.models.config import Section
from vllm_forge.models.placement import Placement
from vllm_forge.publishing import index_contents, pages
from vllm_forge.wheels.manifest import Manifest

LONG = LLAMA_8B | {"max_position_embeddings": 131072}


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def put(name, *memories, cann="9.1.0"):
        text = stand_in.table(*((card, 0, name, each) for card, each in enumerate(memories)))
        stand_in.write(tmp_path / "bin/npu-smi", f"#!/bin/sh\ncat <<'END'\n{text}END\n")
        monkeypatch.setenv("VLLM_FORGE_CANN", str(stand_in.install(tmp_path / cann, cann)))

    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return put


@pytest.fixture
def fit(forge):
    return lambda config: json.loads(forge("fit", models.folder(config), "--json").stdout)


def test_memory_that_is_in_use_is_not_free(cards, fit, context, monkeypatch):
    cards("Ascend910", "0 / 0  56152/ 65536")
    assert (fit(LONG)["fits"], round(fit(LONG)["free_bytes"] / GIB, 1)) == (False, 9.2)
    cards("910B3", "0 / 0  56152/ 65536", "0 / 0  30000/ 65536", "0 / 0  3419/ 65536")
    assert [node["number"] for node in fit(LONG)["nodes"]] == [2]
    assert hardware.show_only(Placement([Node(0, (), 1)])) == {}
    monkeypatch.setenv(hardware.VISIBLE, "0,1")
    found = fitted(LONG, hardware.machine(context(), None))
    assert [node.number for node in found.placement.nodes] == [1]
    assert hardware.show_only(found.placement) == {hardware.VISIBLE: "1"}
    assert 0.5 < found.device_share < 1 - 30000 / 65536


def test_the_310ps_mask_counts_where_the_stack_has_it(cards, fit):
    cards("310P3", "1529 / 44280", cann="8.5.1")
    with_mask = fit(LONG)
    assert 4096 < with_mask["context"] < 60000
    assert 2 * with_mask["context"] ** 2 < with_mask["free_bytes"] - with_mask["weights_bytes"]
    cards("310P3", "1529 / 44280")
    assert fit(LONG)["context"] > 1.5 * with_mask["context"]


def test_a_format_that_the_plugin_does_not_list_is_a_no(cards, fit):
    cards("Ascend910", "0 / 0  3419 / 65536")
    found = fit(LLAMA_8B | AWQ)
    assert found["runs"] is False
    assert "only ascend, compressed-tensors, fp8, deepseek_v4_fp8" in found["reason"]
    assert fit(LLAMA_8B | {"quantize": "w8a8"})["runs"] is True
    assert fit(LLAMA_8B | {"quantization_config": {"quant_method": "fp8"}})["runs"] is None


@pytest.mark.toolchain
def test_the_claims_are_read_for_each_chip_and_decide(plugin_source, cards, context):
    for version in ("0.18.0", "0.23.0", "0.30.0"):
        assert claims.formats(plugin_source(version)) == listed_stack(version).stack.formats
    stored = json.loads((Path(__file__).parent / "data/manifest-1-ascend.json").read_text())

    def verdicts(target, chip):
        said = claims.read(plugin_source("0.23.0"), schema.targets()[target])
        record = Manifest.model_validate(stored | {"plugin": stored["plugin"] | {"claims": said}})
        cards(chip, "1 / 65536")
        here = hardware.machine(context(), record)
        configs = (Section({"model_type": kind}) for kind in ("qwen3", "llama", "llama4", "novel"))
        return here.works, [support.decide(c, None, (), here, None, str).runs for c in configs]

    assert verdicts("ascend-910b", "910B3") == (("bfloat16", "float16"), [True, True, False, None])
    assert verdicts("ascend-310p", "310P3") == (("float16",), [True, None, False, None])


@pytest.mark.parametrize(
    "line",
    [
        'supported_quantization = ["a", *MORE]',
        'supported_quantization = ["a"]\nsupported_quantization += ["b"]',
        "",
    ],
)
def test_a_list_that_code_may_change_is_not_guessed(tmp_path, line):
    stand_in.write(tmp_path / "vllm_ascend/platform.py", line)
    assert claims.read(tmp_path, schema.targets()["ascend-910b"]).formats is None


@given(
    st.text(),
    st.from_regex(r"[A-Z][a-z0-9.-]{0,4}\d", fullmatch=True),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_table_is_read_after_any_text(before, name, ending):
    lines = [
        before,
        "",
        "  | Model | Support | Supported Hardware |",
        "|-|-|-|",
        f"|[{name}](a)| ✅ |A2|",
    ]
    *_, row = claims.rows(ending.join(lines))
    assert (row["Model"], row["Hardware"]) == (name, "A2")


def test_the_index_page_shows_them_as_the_plugins_claim(tmp_path):
    stored = json.loads((Path(__file__).parent / "data/manifest-1-ascend.json").read_text())
    said = {"formats": ["ascend"], "dtypes": ["float16"], "models": {"<A>": "supported"}}
    record = Manifest.model_validate(stored | {"plugin": stored["plugin"] | {"claims": said}})
    with mock.patch.object(pages, "_for_installers"):
        pages.write_all(tmp_path, [index_contents.Entry(record, tmp_path)], None)
    page = (tmp_path / "index.html").read_text()
    assert ("the plugin's own claim" in page, "supported</th><td>&lt;A&gt;" in page) == (True, True)
