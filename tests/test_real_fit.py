"""`fit` with a real vLLM, against transformers. FORGE_TEST_ALL=1 tries every architecture."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support import models
from support.models import ARCHITECTURES, CONFIGS

from vllm_forge.backends.cpu import schema
from vllm_forge.backends.cpu.checks import abilities
from vllm_forge.backends.cpu.compile import tuning
from vllm_forge.installing import installation

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]

USUAL = ("qwen3_5-0_8b", "deepseek-v2-lite", "lfm2-1_2b", "falcon-7b")
RUN = [name for name, row in ARCHITECTURES.items() if "refused" not in row]
NAMES = RUN if os.environ.get("FORGE_TEST_ALL") else USUAL
COUNT = """
import json, sys, torch, transformers
for folder in sys.argv[1:]:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    print(sum(each.numel() for each in model.parameters()))
"""


@pytest.fixture
def fit(forge, real_prefix):
    def run(config, *words):
        done = forge("fit", models.folder(config), "--prefix", real_prefix, "--json", *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_the_listed_parameters_are_those_of_transformers(real_prefix):
    folders = [models.folder(config, name) for name, config in CONFIGS.items()]
    counted = subprocess.check_output([real_prefix / "bin/python", "-c", COUNT, *folders])
    assert list(map(int, counted.split())) == [row["parameters"] for row in ARCHITECTURES.values()]


@pytest.mark.parametrize("name", NAMES)
def test_sizes_come_from_vllm(fit, name):
    found, true = fit(CONFIGS[name], "--dtype=bfloat16"), ARCHITECTURES[name]
    assert found["weights_bytes"] == pytest.approx(2 * true["parameters"], rel=0.03)
    assert (found["kv_bytes_per_token"], found["estimated"]) == (2 * true["kv_values"], [])


def test_what_only_vllm_knows_cannot_run(fit):
    found = fit(models.SMALL | {"head_dim": 40})
    assert (found["runs"], "heads of size 40" in found["reason"]) == (False, True)


@pytest.mark.parametrize(
    ("architecture", "kind", "said"),
    [
        ("T5ForConditionalGeneration", "t5", "T5ForConditionalGeneration"),
        ("XLMRobertaForMaskedLM", "xlm-roberta", "masked model"),
    ],
)
def test_a_model_that_cannot_run_gets_a_plain_no(fit, architecture, kind, said):
    found = fit({"architectures": [architecture], "model_type": kind})
    assert (found["runs"], said in found["reason"], "options" in found["reason"]) == (
        False,
        True,
        False,
    )


def test_no_code_of_the_model_is_run(forge, real_prefix):
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (models.folder(models.SMALL | own) / "mine.py").write_text("open('ran', 'w')")
    done = forge("fit", "model", "--prefix", real_prefix)
    assert (done.returncode, "trust_remote_code" in done.stderr) == (2, True)
    assert not Path("ran").exists()


def test_the_table_for_no_wheel_is_that_of_the_real_one(real_prefix):
    (built,) = installation.find(real_prefix).record.variants
    variant = tuning.tuned(schema.targets()["cpu-x86"].variants[0], tuning.table())
    assert abilities.usual(variant) == built.abilities
