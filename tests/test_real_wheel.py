"""A real wheel on other CPUs, and every running check against a wheel that is broken on purpose.

FORGE_TEST_RESULT=dist/cpu-x86/0.35.0+cpu.avx2-x86_64 pytest -m result -n 0
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from conftest import REAL_RESULT as RESULT
from support.wheels import repack

from vllm_forge.backends.ascend.checks.running import TOLERANCE
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.checks import running
from vllm_forge.envs import python
from vllm_forge.smoke import environment, sandbox, server
from vllm_forge.wheels.wheel import open_wheel

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]

KERNELS = "vllm/_C_AVX2.abi3.so"
RUNNER = "vllm/v1/worker/cpu/standalone_model_runner.py"
LOGITS = b"self.model.compute_logits(sample_hidden_states)"


@pytest.fixture
def smoke(forge, tmp_path):
    """Smoke-test a copy of the wheel after some edits: (exit code, reasons by status and name)."""

    def run(*options, replace=None, append=None):
        def edit(files):
            for name, text in (append or {}).items():
                files[name] += b"\n" + text.encode()
            for name, (old, new) in (replace or {}).items():
                assert old in files[name]
                files[name] = files[name].replace(old, new)

        return outcome(
            forge("smoke", repack(next(RESULT.glob("*.whl")), tmp_path, edit), "--json", *options)
        )

    return run


def outcome(done):
    found = {"passed": {}, "failed": {}, "not_run": {}}
    report = json.loads(done.stdout)
    assert "checks" in report, done.stderr
    for check in report["checks"]:
        found[check["status"]][check["name"]] = check["reason"]
    return done.returncode, found


def test_an_emulated_haswell_adds_its_checks_to_the_result(forge, tmp_path):
    folder = shutil.copytree(RESULT, tmp_path / "result")
    assert forge("smoke", folder, "--smoke", "kernels", "--emulate", "Haswell").returncode == 0
    recorded = json.loads((folder / "manifest.json").read_text())["checks"]
    attention = [check for check in recorded if check["name"] == "kernels.avx2.attention"]
    assert {(c["status"], c["emulated"]) for c in attention} == {
        ("passed", False),
        ("passed", True),
    }


def test_a_cpu_without_avx2_gets_a_message(smoke):
    code, found = smoke("--smoke", "kernels", "--emulate", "Nehalem")
    assert code == 0
    assert "lacks avx2" in found["not_run"]["kernels.avx2.load"]
    assert "This CPU lacks avx2, f16c" in found["passed"]["kernels.selection"]


def test_on_a_better_cpu_vllm_uses_only_what_the_variant_has(smoke):
    # bfloat16 is where vLLM would reach for AMX.
    pretend = """
import torch
for name in ("avx512", "avx512_bf16", "amx_tile", "amx_fp16"):
    setattr(torch.cpu, f"_is_{name}_supported", lambda: True)
"""
    use = """
if "check_selection" in __import__("sys").argv[0]:
    import torch
    from vllm.model_executor.layers.utils import check_cpu_sgl_kernel
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa
    assert torch.cpu._is_amx_tile_supported()
    assert _get_attn_isa(torch.bfloat16, 128, 64) == "vec"
    assert not check_cpu_sgl_kernel(64, 64, torch.bfloat16)
"""
    edits = {"vllm/env_override.py": pretend, "vllm/__init__.py": use}
    code, found = smoke("--smoke", "generate", append=edits)
    assert (code, found["failed"]) == (0, {})
    assert "generate.avx2" in found["passed"]


def test_onednn_takes_nothing_from_the_release_inside_torch(smoke, tmp_path):
    trace = f"""
if "check_selection" in __import__("sys").argv[0]:
    import subprocess, sys
    load = "import runpy, sys; runpy.run_path(sys.argv[1])['load']()"
    chooser = os.path.join(os.path.dirname(__file__), "_cpu_variant.py")
    env = os.environ | {{"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": "{tmp_path}/loader"}}
    subprocess.run([sys.executable, "-c", load, chooser], env=env, check=True)
"""
    assert smoke("--smoke", "kernels", append={"vllm/env_override.py": trace})[0] == 0
    lines = "".join(path.read_text() for path in tmp_path.glob("loader.*"))
    sources = set(re.findall(r"binding file \S+/libdnnl-\S+ \S+ to \S+/(\S+) .*dnnl", lines))
    assert [name.split("-")[0] for name in sources] == ["libdnnl"]


def test_kernels_with_wrong_numbers_are_not_published(forge):
    patch = Path(__file__).with_name("data") / "wrong-kernels.patch"
    code, found = outcome(
        forge("build", "--target=cpu-x86", "--isa=avx2", "--patch", patch, "--json")
    )
    assert code == 6
    kinds = ("activation", "norm", "rotary", "attention", "matrix", "exp", "rounding", "experts")
    assert list(found["failed"]) == [f"kernels.avx2.{kind}" for kind in kinds]
    assert all(
        re.search("from torch|not accurate|not rounded", why) for why in found["failed"].values()
    )
    assert not Path("dist").exists()


def test_a_library_that_does_not_load(smoke):
    code, found = smoke(
        "--smoke", "kernels", replace={KERNELS: (b"torchCheckFail", b"noSuchFunction")}
    )
    assert (code, list(found["failed"])) == (6, ["kernels.avx2.load"])


def test_a_wheel_that_loads_no_kernels(smoke):
    start = b"def import_kernels(cls) -> None:"
    lazy = {"vllm/platforms/cpu.py": (start, start + b"\n        return")}
    code, found = smoke("--smoke", "kernels", replace=lazy)
    assert (code, list(found["failed"])) == (6, ["kernels.selection"])


def test_a_model_that_generates_wrong_tokens(smoke):
    code, found = smoke(replace={RUNNER: (LOGITS, LOGITS + b".roll(1, -1)")})
    assert (code, list(found["failed"])) == (6, ["generate.avx2"])
    assert "serve.health" in found["not_run"]


@pytest.mark.parametrize(("change", "status"), [(b"", "passed"), (b" * 1.2", "failed")])
def test_the_float16_comparison_that_an_npu_gets(context, tmp_path, change, status):
    def edit(files):
        files[RUNNER] = files[RUNNER].replace(LOGITS, LOGITS + change)

    # On a CPU, log probabilities need the compiler that this level brings.
    ctx, target = context(smoke="serve"), cpu.targets()["cpu-x86"]
    interpreter = python.provide(ctx, python.choose(ctx, ["3.12"]))
    scope, lock = running.scope(ctx, target.platform, target.variants), RESULT / "requirements.lock"
    ready = environment.prepare(ctx, target.platform, scope, interpreter, lock.read_text())
    wheel = open_wheel(repack(next(RESULT.glob("*.whl")), tmp_path, edit))
    with sandbox.install(ctx, ready, [wheel]) as box:
        (check,) = box.check_generation(
            "generate",
            server.compiler_variables(box),
            engine=sandbox.ENGINE | {"dtype": "float16"},
            tolerance=TOLERANCE,
        )
    assert (check.status, "at step" in str(check.reason)) == (status, status == "failed"), check


def test_a_server_that_does_not_start(smoke):
    code, found = smoke(append={"vllm/entrypoints/cli/serve.py": "raise OSError('broken')"})
    assert (code, found["failed"]) == (6, {"serve.health": "OSError: broken"})


def test_a_server_that_answers_wrongly(smoke):
    only_served = LOGITS + b' * (1 if "check_generate" in __import__("sys").argv[0] else -2)'
    chat = "vllm/entrypoints/openai/chat_completion/api_router.py"
    code, found = smoke(
        replace={RUNNER: (LOGITS, only_served), chat: (b"/v1/chat/", b"/v0/chat/")},
        append={"vllm/env_override.py": "os.environ['VLLM_CPU_CI_ENV'] = '1'"},  # no compiling
    )
    assert code == 6
    assert list(found["failed"]) == [
        f"serve.{n}" for n in ("completion", "logprobs", "sampling", "chat")
    ]
