"""What `models` and `upstream` choose, expect and require, and the table of what a wheel runs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import tiny_vllm
from support.wheels import library, make_wheel

from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.checks import abilities, model_checks, running, upstream_checks
from vllm_forge.host import resources
from vllm_forge.host.cpu import Host
from vllm_forge.smoke.environment import SCRIPTS
from vllm_forge.wheels import manifest
from vllm_forge.wheels.wheel import open_wheel

X86, ARM = cpu.targets()["cpu-x86"], cpu.targets()["cpu-aarch64"]
AVX2, AVX512, AMX = X86.variants
REFUSING = """
class VllmConfig:
    def _get_standalone_cpu_model_runner_unsupported_features(self):
        return [{}]

    def of_another_runner(self):
        return ["speculative decoding"]
"""


def abilities_of(variant, content, refused=""):
    files = {"vllm/__init__.py": "", f"vllm/{variant.module}.abi3.so": content}
    files["vllm/config/vllm.py"] = REFUSING.format(refused)
    return abilities.of(open_wheel(make_wheel(Path(), "vllm", "9+cpu", files)), variant)


@pytest.fixture
def roomy(context, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 16 * resources.GIB)

    def make(**flags):
        ctx = context(require_smoke=True, **flags)
        ctx.host = Host("x86_64", "Haswell", frozenset({"avx2", "f16c"}), "2.36")
        return ctx

    return make


def required(ctx, target=X86):
    scope = running.scope(ctx, target.platform, target.variants[:1])
    return scope, running.required(ctx, target, scope, target.variants[:1], True)


@pytest.mark.toolchain
def test_abilities_follow_the_operators_in_a_library(toolchain, tmp_path):
    code = 'const char* texts[] = {"cpu_gemm_wna16(Tensor a)", "onednn_scaled_mm has failed"};'
    can = abilities_of(AVX2, library(toolchain, tmp_path, code).read_bytes())
    assert (can["awq"].runs, can["awq"].verdict) == (True, "float16 or bfloat16")
    assert (can["w8a8"].verdict, "oneDNN" in can["w8a8"].reason) == ("no", True)
    assert can["dense"].reason == "its kernel library has no cpu_attention_with_kv_cache"


def test_abilities_follow_the_variant_and_the_runner():
    assert [abilities_of(v, b"")["fp8-kv-cache"].runs for v in (AVX2, AVX512)] == [False, True]
    assert abilities_of(AVX2, b"")["speculation"].runs
    assert not abilities_of(AVX2, b"", '"speculative decoding"')["speculation"].runs


def test_a_case_is_expected_to_run_only_in_its_dtypes_and_on_its_cpus():
    can = abilities_of(AMX, b"\0fused_experts_cpu(")
    runs = [
        model_checks.cases().describe(f"mxfp4-{dtype}", can, flags)["runs"]
        for dtype, flags in (
            ("bfloat16", ["amx_tile"]),
            ("bfloat16", []),
            ("float32", ["amx_tile"]),
        )
    ]
    assert runs == [True, False, False]


def test_every_ability_has_a_case_and_every_no_has_a_reason():
    cases, can = model_checks.cases(), abilities_of(AVX2, b"")
    assert {case.ability for case in cases.cases.values()} == abilities.table().keys()
    assert all(cases.describe(run, can, ())["config"] for run in cases.runs)
    assert set(cases.emulated) <= cases.runs.keys()
    assert all(each.reason for each in can.values() if each.verdict != "yes")


def test_the_new_levels_are_listed_and_required_only_on_request(roomy):
    scope, names = required(roomy())
    assert (scope.blocked, scope.runs("models")) == ({}, False)
    assert not [name for name in names if name.startswith(("models", "upstream"))]
    added = set(required(roomy(smoke="upstream"))[1]) - set(names)
    assert added == {*model_checks.names(AVX2).values(), "upstream.avx2.sample"}
    few = required(roomy(smoke="upstream", cases="qwen3, lfm2-float32,test_onednn", all_tests=True))
    assert [name for name in few[1] if name not in names] == [
        *(f"models.avx2.qwen3-{dtype}" for dtype in abilities.DTYPES),
        "models.avx2.lfm2-float32",
        "upstream.avx2.all.test_onednn",
    ]


def test_under_emulation_they_run_although_serve_does_not(roomy):
    scope, names = required(roomy(smoke="upstream"), ARM)
    assert (list(scope.blocked), scope.runs("upstream")) == (["serve"], True)
    assert sum(name.startswith("models.") for name in names) == len(model_checks.cases().emulated)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--smoke=models", "--cases=lfm3"], "lfm2"),
        (["--smoke=models", "--cases=,"], "names no case"),
        (["--cases=lfm2"], "--smoke models"),
        (["--smoke=models", "--cases=test_onednn"], "--smoke upstream"),
        (["--all-tests"], "--smoke upstream"),
        (["--target=ascend-910b", "--kernels=prebuilt", "--smoke=models"], "no `models` checks"),
    ],
)
def test_a_choice_that_would_check_nothing_is_refused(forge, monkeypatch, words, named):
    monkeypatch.setenv("VLLM_FORGE_TARGET", "cpu-x86")
    done = forge("plan", *words)
    assert (done.returncode, named in done.stderr) == (2, True), done.stderr


def test_an_x86_release_requires_both_levels(forge):
    for job in json.loads(forge("matrix", "--target=cpu-x86", "--json").stdout)["include"]:
        assert job["smoke"] == "upstream"
        assert {"models.avx2.*", "upstream.avx2.sample"} <= set(job["required_checks"])


def test_the_test_files_are_those_of_the_sources_own_jobs():
    jobs = "- pytest tests/kernels/new.py::One tests/kernels/gone.py tests/models/big.py\r\n"
    jobs += "  # pytest tests/kernels/off.py\r\n"
    names = ["kernels/new", "kernels/off", "kernels/gpu", "models/big", "v1/worker/cpu/test_a"]
    files = {f"tests/{name}.py": "" for name in names}
    tiny_vllm.write(Path("fork"), files | {".buildkite/hardware_tests/cpu.yaml": jobs})
    found = upstream_checks.files(Path("fork"))
    assert found == ["tests/kernels/new.py", "tests/v1/worker/cpu/test_a.py"]


KNOWN = "tests/kernels/test_onednn.py::test_onednn_gemm[1]"
ITS_ERROR = "RuntimeError: could not create a primitive descriptor"


@pytest.mark.parametrize(
    ("variant", "tests", "status", "said"),
    [
        ("avx2", {"a": "passed", KNOWN: ITS_ERROR}, "passed", "1 failed as expected"),
        ("avx512", {"a": "passed", KNOWN: ITS_ERROR}, "failed", f"unexpectedly: {KNOWN}"),
        ("avx2", {"a": "passed", KNOWN: "another error"}, "failed", "another error"),
        ("avx2", {KNOWN: "passed"}, "passed", f"1 passed unexpectedly: {KNOWN}"),
        ("avx2", {"a": "skipped", KNOWN: ITS_ERROR}, "not_run", "1 were skipped"),
        ("avx2", {}, "not_run", "0 passed"),
    ],
)
def test_a_failure_is_expected_by_its_test_variant_and_error(context, variant, tests, status, said):
    ran = {
        name: {"outcome": text if text in ("passed", "skipped") else "failed", "error": text}
        for name, text in tests.items()
    }
    check = upstream_checks.judge(context(), "upstream", variant, [{"collected": 9, "tests": ran}])
    assert (check.status, said in check.reason) == (status, True), check.reason


def test_upstreams_tests_are_told_of_no_instructions_beyond_the_variant():
    denied = [set(recipe.load().probes.denied(each.features)) for each in (AVX2, AVX512, AMX)]
    assert denied[0] - denied[1] == {"_is_avx512_supported"}
    assert {"_is_avx512_bf16_supported", "_is_amx_tile_supported"} <= denied[1]
    assert not denied[2]


def forks(jobs):
    code = "import json, os, time\nfrom forge_forks import run_all\n"
    code += f"print(json.dumps([(e.sent, e.fault) for e in run_all([{jobs}], 2, 2)]))"
    env = os.environ | {"PYTHONPATH": str(SCRIPTS)}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


def test_a_fork_that_crashes_or_hangs_harms_no_other():
    done = forks("lambda s: time.sleep(60), lambda s: (s(1), os.abort()), lambda s: s(2)")
    assert json.loads(done.stdout.splitlines()[-1]) == [
        [[], "did not finish in time"],
        [[1], "died of SIGABRT"],
        [[2], None],
    ]


def test_a_fork_that_is_killed_for_memory_is_not_blamed_on_the_wheel():
    assert forks("lambda s: os.kill(os.getpid(), 9)").returncode == -signal.SIGKILL


@pytest.mark.toolchain
def test_the_index_page_shows_what_a_wheel_runs(forge, make_result):
    can = abilities_of(AVX2, b"")
    can["awq"] = can["awq"].model_copy(update={"reason": "<b>why</b>"})
    built = AVX2.model_dump(include={"name", "cpu_flags", "dtypes"})
    make_result(variants=[manifest.VariantBuilt(**built, compiled_with=(), abilities=can)])
    assert forge("index", "dist", "--out=site").returncode == 0
    page = Path("site/index.html").read_text()
    assert "not tried with models" in page
    assert ("<td>AWQ</td>" in page, "&lt;b&gt;why" in page, "<b>why" in page) == (True, True, False)


@pytest.mark.toolchain
def test_upstream_does_not_take_published_tests_for_those_of_a_fork(forge, make_result):
    own = {"name": "a.patch", "origin": "user", "sha256": "0"}
    done = forge("smoke", make_result(patches=[own]), "--smoke=upstream")
    assert (done.returncode, "--source" in done.stderr) == (2, True), done.stderr
