"""Ways in which a bad wheel could come to look good."""

import json
import runpy
import sys
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from conftest import ROOT

from vllm_forge.backends.cpu import build as cpu_build
from vllm_forge.commands import check as check_task
from vllm_forge.errors import CheckError
from vllm_forge.smoke.environment import SCRIPTS
from vllm_forge.smoke.sandbox import Sandbox
from vllm_forge.wheels import manifest, result
from vllm_forge.wheels.checks import Check

GOOD = Check(name="generate.avx2", status="passed", cpu="this")
BAD = Check(name="generate.avx2", status="failed", reason="wrong tokens", cpu="this")


def failures(done):
    assert done.returncode == 6, done.stderr
    return {c["name"]: c["reason"] for c in json.loads(done.stdout)["checks"] if c["reason"]}


@pytest.mark.toolchain
def test_a_build_does_not_cover_a_failed_smoke_with_a_stored_pass(build, monkeypatch):
    outcome = [GOOD]
    monkeypatch.setattr(cpu_build, "run_checks", lambda *_: list(outcome))
    folder, _ = build(build_number=41)
    outcome[:] = [BAD]
    backend = SimpleNamespace(smoke=lambda *_: (outcome, ()), audit=lambda *_: [], targets=dict)
    with monkeypatch.context() as patched:
        patched.setattr(check_task, "_backend", lambda _: backend)
        with pytest.raises(CheckError, match="wrong tokens"):
            check_task.smoke(build.ctx, str(folder))
    with pytest.raises(CheckError, match="wrong tokens"):
        build(build_number=41)
    assert BAD in manifest.read(folder).checks
    outcome[:] = [GOOD]
    assert BAD not in build(build_number=41)[1].checks, "only a new run may replace a failure"


@pytest.mark.toolchain
def test_a_failure_on_another_cpu_fails_a_build_and_a_smoke(build, forge):
    folder, _ = build()
    result.add_checks(build.ctx.store, folder, [BAD.model_copy(update={"cpu": "another"})])
    with pytest.raises(CheckError, match="wrong tokens"):
        build()
    done = forge("smoke", folder, "--smoke", "audit", "--json")
    assert failures(done)["generate.avx2"] == "wrong tokens"


@pytest.mark.parametrize(
    ("ending", "status"), [("", "passed"), ("os.abort()", "failed"), ("exit(3)", "failed")]
)
def test_a_script_that_reports_and_then_crashes_has_failed(context, tmp_path, ending, status):
    script = tmp_path / "check.py"
    script.write_text(f"import os, forge_report\nforge_report.check('a', str)\n{ending}")
    venv, env = SimpleNamespace(python=sys.executable), {"PYTHONPATH": str(SCRIPTS)}
    (check,) = Sandbox(context(), None, venv, tmp_path, env).run_checks(script, {"a": "kernels.a"})
    assert check.status == status


@pytest.fixture
def kernels(monkeypatch):
    """The script's decisions, which need no arithmetic. test_real_wheel.py has it on real torch."""
    torch = MagicMock()
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch.nn", torch.nn)
    monkeypatch.syspath_prepend(SCRIPTS)
    path = ROOT / "src/vllm_forge/backends/cpu/checks/scripts/check_kernels.py"
    monkeypatch.syspath_prepend(path.parent)
    names = runpy.run_path(str(path))["matrix"].__globals__

    def on(*flags):
        names.update(cpu_flags=lambda: set(flags), _int8_matrix=lambda _: None)
        return SimpleNamespace(**names)

    return on


@pytest.mark.parametrize(
    ("flags", "error", "excused"),
    [
        (["avx2"], "could not create a primitive descriptor", True),
        (["avx2"], "an illegal memory access", False),
        (["avx512bf16"], "could not create a primitive descriptor", False),
    ],
)
def test_only_a_cpu_without_bfloat16_may_refuse_its_product(kernels, flags, error, excused):
    script = kernels(*flags)
    script.torch.ops._C.create_onednn_mm_handler.side_effect = RuntimeError(error)
    assert script.check("matrix", lambda: script.matrix(script.torch.bfloat16)) == excused


def test_a_kernel_that_was_not_tried_has_not_passed(kernels, capsys):
    script = kernels("avx512f")
    del script.torch.ops._C.create_onednn_mm_handler
    script.check("amx", script.amx)
    script.check("matrix", lambda: script.no_matrix(None))
    assert capsys.readouterr().out.count('"status": "not_run"') == 2


@pytest.mark.toolchain
def test_machines_that_check_one_result_at_once_lose_nothing(make_result, context, tmp_path):
    folder = make_result(checks=[])

    def machine(name):
        store = context(cache=tmp_path / name).store
        for number in range(15):
            result.add_checks(store, folder, [Check(name=f"c{number}", status="passed", cpu=name)])

    machines = [threading.Thread(target=machine, args=[name]) for name in "abc"]
    for step in (threading.Thread.start, threading.Thread.join):
        for each in machines:
            step(each)
    assert len(manifest.read(folder).checks) == 45


@pytest.mark.toolchain
def test_a_wheel_is_audited_for_the_target_that_was_named(make_result, forge):
    folder = make_result()
    wheel = next(folder.glob("*.whl"))
    assert forge("audit", wheel, "--target", "cpu-x86").returncode == 0
    for path, target in ((wheel, "cpu-aarch64"), (wheel, "ascend-910b"), (folder, "cpu-aarch64")):
        assert failures(forge("audit", path, "--target", target, "--json"))


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("flaw", "named"),
    [
        ({"target": "cpu-aarch64"}, "cpu-aarch64 is not for"),
        ({"arch": "aarch64"}, "says aarch64"),
        ({"vllm": "0.34.0"}, "of vLLM 0.34.0"),
        ({"build_number": 2}, "build number"),
        ({"onednn": "none"}, "oneDNN is none"),
        ({"variants": []}, "other variants"),
        ({"files": {"../outside.py": ""}}, "outside the environment"),
        ({"files": {"vllm/_C_AVX2.abi3.so": None}}, "promises the avx2 kernels"),
        ({"files": {"vllm/_C_AVX2.abi3.so": b""}}, "not a library"),
    ],
)
def test_a_result_that_is_not_what_it_says_fails_and_is_not_indexed(
    make_result, forge, flaw, named
):
    folder = make_result(checks=[GOOD], **flaw)
    assert named in str(failures(forge("audit", folder, "--json")))
    assert forge("index", "dist", "--out", "site").returncode == 6
    assert not Path("site").exists()


@pytest.mark.toolchain
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_member_that_is_there_twice_fails(make_result, forge):
    wheel = next(make_result().glob("*.whl"))
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("vllm/__init__.py", "")
    assert "2 times" in failures(forge("audit", wheel, "--json"))["audit.contents"]
