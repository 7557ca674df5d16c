"""The `models` and `upstream` levels against a real wheel that is broken on purpose."""

import json
import re
from pathlib import Path

import pytest
from support.wheels import repack
from test_real_wheel import RESULT, outcome

from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.checks import abilities, running
from vllm_forge.backends.cpu.checks.audit import held_variants
from vllm_forge.envs import python
from vllm_forge.matrix import catalog
from vllm_forge.smoke import environment, sandbox
from vllm_forge.sources import origin, tree
from vllm_forge.wheels import manifest
from vllm_forge.wheels.wheel import open_wheel

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]
X86 = cpu.targets()["cpu-x86"]


@pytest.fixture
def level(context, tmp_path):
    """Run one level alone on a copy of the wheel, after replacing text in its files."""

    def run(name, cases, replace):
        def edit(files):
            for file, (old, new) in replace.items():
                assert old in files[file]
                files[file] = files[file].replace(old, new)

        ctx = context(smoke=name, cases=cases)
        published = origin.released("vllm", catalog.release(manifest.read(RESULT).vllm).source)
        scope = running.scope(ctx, X86.platform, X86.variants)
        ready = environment.prepare(
            ctx,
            X86.platform,
            scope,
            python.provide(ctx, python.choose(ctx, ["3.12"])),
            (RESULT / "requirements.lock").read_text(),
            tree.unpacked(ctx, published.fetch(ctx)),
        )
        wheel = open_wheel(repack(next(RESULT.glob("*.whl")), tmp_path, edit))
        with sandbox.install(ctx, ready, [wheel]) as box:
            done = running.in_vllm(box, name, scope, wheel, held_variants(wheel, X86)[0])
        return {c.name.rpartition(".")[2]: c for c in done if c.status != "not_run"}

    return run


def test_wrong_expert_and_state_space_kernels_pass_serve_and_fail_models(forge):
    patch = Path(__file__).with_name("data") / "wrong-model-kernels.patch"
    cases = "--cases=llama-float32,qwen3-moe-float32,mamba2-float32"
    words = ("--target=cpu-x86", "--isa=avx2", "--smoke=models", cases, "--json")
    code, found = outcome(forge("build", *words, "--patch", patch))
    assert code == 6
    assert {"serve.logprobs", "models.avx2.llama-float32"} <= found["passed"].keys()
    assert list(found["failed"]) == [f"models.avx2.{n}-float32" for n in ("qwen3-moe", "mamba2")]
    assert all("differ from those of transformers" in why for why in found["failed"].values())


def test_each_of_our_corrections_is_needed_and_a_wrong_no_is_found(level, monkeypatch):
    wrong = abilities.table()["embeddings"].model_copy(update={"operators": ("absent",)})
    monkeypatch.setitem(abilities.table(), "embeddings", wrong)
    models = "vllm/model_executor"
    undone = {
        f"{models}/layers/rotary_embedding/base.py": (b"if query.dim() > 2 or", b"if False and"),
        f"{models}/models/lfm2_moe.py": (b"if config.tie_word_embeddings else", b"if True else"),
        f"{models}/layers/fused_moe/router/cpu_router.py": (b"bias is None", b"bias is not 0"),
    }
    names = ["deepseek", "lfm2", "lfm2-moe-untied", "ernie4_5"]
    done = level("models", ",".join(f"{n}-float32" for n in (*names, "embeddings")), undone)
    assert {check.status for check in done.values()} == {"failed"}
    assert all("differ from" in done[f"{name}-float32"].reason for name in names)
    assert "the table says" in done["embeddings-float32"].reason


def test_each_added_feature_and_format_is_checked(level):
    broken = {
        "vllm/_cpu_speculation.py": (b"if token != sampled[n]", b"if False"),
        "vllm/_cpu_runner.py": (b"own.copy_(given)", b"pass"),
        "vllm/_cpu_features.py": (b"or has_processors", b""),
        "vllm/_cpu_four_bit.py": (b"if config.zero_points else", b"if False else"),
        "vllm/_cpu_eight_bit.py": (b"scales[:, None]", b"scales.flip(0)[:, None]"),
        "vllm/_cpu_dense.py": (b".flatten()) > 1:", b".flatten()) > 9:"),
        "vllm/_cpu_expert_formats.py": (b"(-1, 2, 4)", b"(-1, 4, 2)"),
        "vllm/_cpu_quantize.py": (b"weight.data, self.bits", b"weight.data.flip(0), self.bits"),
    }
    cases = "speculation,draft-model-float32,prompt-embeddings,logits-processor,awq-float16"
    done = level("models", f"{cases},w8a8-float32,nvfp4,awq-experts,quantize-int8", broken)
    assert [check.status for check in done.values()] == ["failed"] * 9
    assert all(re.search("differ from|draft tokens", check.reason) for check in done.values())


def test_upstreams_tests_find_a_wrong_answer_and_go_on_after_a_crash(level):
    crash = b"__import__('os').abort(); "
    broken = {
        "vllm/_cpu_ops.py": (b"torch.ops._C.apply_logit_bias_cpu(", b"(lambda *_: None)("),
        "vllm/v1/worker/cpu/block_table.py": (
            b"ops.gather_block_table_cpu(",
            crash + b"ops.gather_block_table_cpu(",
        ),
    }
    done = level("upstream", "test_cpu_logit_bias,test_cpu_block_table,test_cpu_logprob", broken)
    assert [check.status for check in done.values()] == ["failed", "failed", "passed"]
    assert "died of SIGABRT" in done["test_cpu_block_table"].reason
    assert " 0 passed" not in done["test_cpu_block_table"].reason


def test_the_manifest_agrees_with_the_table_in_the_docs():
    page = (Path(__file__).parents[1] / "docs/wheels.md").read_text()
    stored = json.loads((RESULT / "manifest.json").read_text())["variants"][0]["abilities"]
    assert stored.keys() == abilities.table().keys()
    for ability in manifest.read(RESULT).variants[0].abilities.values():
        assert f"| {ability.title} | {ability.verdict} |" in page
