"""The tuning of a real wheel: what it gives, and its checks when it is broken on purpose."""

import json
import os
import re
import struct
import subprocess

import pytest
from conftest import REAL_RESULT, ROOT
from support.wheels import repack
from test_real_serving import MODEL
from test_real_wheel import KERNELS, outcome

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]
IN_ONE_PROCESS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def test_kernels_that_subtract_their_products_fail_their_checks(forge, tmp_path):
    def edit(files):  # vfmadd231ps on 256 bits becomes vfmsub231ps
        second, third = (re.escape(bytes(r)) for r in (range(2, 256, 32), range(5, 128, 8)))
        files[KERNELS] = re.sub(b"(?<=\xc4[%s][%s])\xb8" % (second, third), b"\xba", files[KERNELS])
        # Sampling then takes the noise to be smaller than it is.
        files[KERNELS] = files[KERNELS].replace(struct.pack("f", 0.6932), struct.pack("f", 0.1))

    wheel = repack(next(REAL_RESULT.glob("*.whl")), tmp_path, edit)
    code, found = outcome(forge("smoke", wheel, "--smoke=kernels", "--json"))
    assert code == 6
    for name in ("attention", "experts", "products", "four-bit", "eight-bit"):
        assert "from torch" in found["failed"][f"kernels.avx2.{name}"]
    assert "changes the weights" in found["failed"]["kernels.avx2.quantize"]
    assert "passes over the best token" in found["failed"]["kernels.avx2.sampling"]


def test_steps_are_replayed_only_where_that_changes_nothing(real_prefix, tmp_path):
    argv = [real_prefix / "bin/python", ROOT / "tests/support/replaying.py", tmp_path]
    found = json.loads(
        subprocess.check_output(argv, env=os.environ | IN_ONE_PROCESS).splitlines()[-1]
    )
    plain = found.pop("plain")
    assert plain["replayed"] > 10
    assert plain["answers"] == found["switched off"]["answers"]
    assert plain["answers"][0][0] == plain["alone"][0]  # sampled with a seed
    assert found["new weights"].pop("replayed") > 10
    assert found.pop("new weights")["answers"] != plain["answers"]
    reasons = {
        "switched off": "FORGE_CPU_REPLAY",
        "a hook": "has a hook",
        "changed code": "we have not seen the code in",
        "a read": "Python reads a tensor",
        "hidden state": "gave another result",
        "experts": "it has experts",
        "LoRA": "LoRA is on",
    }
    for name, outcome_of_it in found.items():
        assert (outcome_of_it["replayed"], reasons.pop(name) in outcome_of_it["log"]) == (0, True)
    assert not reasons


def test_a_process_that_sleeps_between_steps_does_not_miss_its_turn(real_prefix):
    argv = [real_prefix / "bin/python", ROOT / "tests/support/waiting.py"]
    found = json.loads(subprocess.check_output(argv).splitlines()[-1])
    assert found == {"lost": 0, "longest_sleep_ms": 10}


def test_speculation_changes_no_token_of_any_kind_of_request(real_prefix):
    ngrams = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    drafts = [{"method": "draft_model", "model": MODEL}] if os.environ.get("FORGE_TEST_ALL") else []
    engines = [
        {"speculative_config": config | {"num_speculative_tokens": 3}}
        for config in (ngrams, *drafts, {"method": "suffix"})
    ]
    env = os.environ | IN_ONE_PROCESS
    script = ROOT / "tests/support/speculating.py"
    argv = [real_prefix / "bin/python", script, MODEL, json.dumps([{}, *engines])]
    plain, *speculating, refused = json.loads(
        subprocess.check_output(argv, env=env).splitlines()[-1]
    )
    for each in speculating:
        assert each["tokens"] == plain["tokens"]
        assert each["logprob"] == pytest.approx(plain["logprob"], abs=1e-3)
        assert each["drafted"] / 3 < each["kept"] < each["drafted"]
    assert "speculative decoding with the method suffix" in refused["error"]
