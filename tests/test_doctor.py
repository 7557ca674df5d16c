import dataclasses
import json
import os
import re
from pathlib import Path

import pytest
from support import cann as stand_in

from vllm_forge.commands import doctor
from vllm_forge.errors import HostError
from vllm_forge.host import resources


def notes(report):
    return {note["name"]: note for note in report["host"]}


def test_the_advice_is_a_build_that_plans(either, server, monkeypatch):
    for name in ("simple/vllm/index.html", "conda/noarch/repodata.json"):
        stand_in.write(server.root / name, "{}")
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", server.protect("me", "s3cret") + "/simple")
    monkeypatch.setenv("VLLM_FORGE_CONDA_CHANNEL", server.protect("me", "s3cret") + "/conda")
    done = either("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, "s3cret" in done.stdout) == (0, False)
    plan = json.loads(either("plan", *report["command"].split()[2:], "--json").stdout)
    native = json.loads(
        either("plan", "--target", report["target"], "--isa=native", "--json").stdout
    )
    assert plan["variants"] == native["variants"] == [report["isa"]]

    monkeypatch.setenv("VLLM_FORGE_CONDA_CHANNEL", f"{server.url}/conda")
    done = either("doctor")
    assert (done.returncode, "answers 401" in done.stderr, ".netrc" in done.stderr) == (
        3,
        True,
        True,
    )


def test_each_shortage_has_a_fix(context, monkeypatch):
    ctx = context(offline=True)
    ctx.host = dataclasses.replace(ctx.host, flags=frozenset(), glibc="2.17")
    for probe in ("free_memory", "free_shared_memory", "free_disk"):
        monkeypatch.setattr(resources, probe, lambda *_: 64 << 20)
    with pytest.raises(HostError, match="memory, glibc") as raised:
        doctor.doctor(ctx)
    assert {name for name, note in notes(raised.value.report).items() if note["fix"]} == {
        "cpu",
        "memory",
        "shm",
        "disk",
        "glibc",
    }
    assert raised.value.report["command"] is None


@pytest.mark.parametrize(
    ("chip", "cann", "code", "advice"),
    [
        ("310P3", {"version": "8.5.1", "ops": "310p"}, 0, "--target ascend-310p --vllm 0.18.0"),
        ("A2G3", {"version": "9.2.1"}, 0, "--target ascend-910b --vllm 0.30.0"),
        ("Ascend950PR", {"ops": "950"}, 0, "--target ascend-950 --vllm 0.23.0"),
        ("910B4", {"version": "9.0.0"}, 0, "--target ascend-910b --plugin 0.22.1rc1"),
        ("910B4", {"version": "8.5.0"}, 3, "--target ascend-910b --vllm 0.18.0"),
        ("910B4", {"nnal": False}, 3, "--target ascend-910b --vllm 0.23.0"),
        ("910B4", {"version": "7.0.0"}, 3, "--target ascend-910b"),
    ],
)
def test_an_npu_and_its_cann_choose_the_stack(
    forge, monkeypatch, tmp_path, chip, cann, code, advice
):
    monkeypatch.setenv("PATH", f"{stand_in.npu_smi(tmp_path / 'bin', chip)}:{os.environ['PATH']}")
    done = forge(
        "doctor", "--offline", "--json", "--cann", stand_in.install(Path("A").absolute(), **cann)
    )
    assert (done.returncode, json.loads(done.stdout)["command"]) == (
        code,
        f"vllm-forge build {advice}",
    )


def test_one_conda_mirror_of_two_is_enough(context, server):
    stand_in.write(server.root / "second/noarch/repodata.json", "{}")
    for second, status in (("second", "warning"), ("absent", "problem")):
        addresses = dict.fromkeys(("index_url", "conda_channel"), server.url)
        ctx = context(**addresses, conda_fallback=f"{server.url}/{second}")
        assert {note.name: note.status for note in doctor._mirrors(ctx, None)}["conda"] == status


@pytest.mark.parametrize("chip", ["910B", "910ProB", "310"])
def test_a_chip_that_the_plugin_does_not_support_is_the_problem(forge, monkeypatch, tmp_path, chip):
    monkeypatch.setenv("PATH", f"{stand_in.npu_smi(tmp_path / 'bin', chip)}:{os.environ['PATH']}")
    done = forge("doctor", "--offline")
    assert (done.returncode, "does not support this chip" in done.stderr) == (3, True)
    assert ("first-generation" in done.stderr) == chip.startswith("910")
    for words in (["doctor", "--offline"], ["plan"], ["plan", "--kernels=source"]):
        other = forge(*words, "--target=ascend-910b")
        assert (other.returncode, "does not support this chip" in other.stderr) == (3, True)
        assert "CANN" not in done.stdout + done.stderr + other.stdout + other.stderr


@pytest.mark.parametrize(
    ("target", "cann", "named", "packages"),
    [
        ("ascend-950", None, "CANN 9.1.0; this host has none", ["toolkit", "950-ops", "nnal"]),
        ("ascend-910b", {"ops": None}, "for 910b; this host has none", ["910b-ops"]),
        ("ascend-a3", {"nnal": False}, "this host has the one for 910b", ["A3-ops", "nnal"]),
    ],
)
def test_each_missing_part_of_cann_gets_its_commands(
    forge, tmp_path, target, cann, named, packages
):
    root = cann and stand_in.install(tmp_path / "my Ascend", **cann)
    done = forge("doctor", "--offline", "--target", target, *(["--cann", root] if root else []))
    assert (done.returncode, named in done.stderr) == (3, True)
    advice = done.stderr.partition("error:")[0]
    place = f"'{root}'" if root else "$HOME/Ascend"
    installed = re.findall(r"bash Ascend-cann-(\S+)_9.1.0_linux-\w+.run --install (.*)", advice)
    assert installed == [(name, f"--install-path={place}") for name in packages]


def test_a_mac_is_told_that_it_needs_linux(context):
    ctx = context(offline=True)
    ctx.host = dataclasses.replace(ctx.host, arch="arm64", glibc=None, flags=frozenset())
    with pytest.raises(HostError) as raised:
        doctor.doctor(ctx)
    assert "needs Linux" in raised.value.advice
    assert "aarch64" not in raised.value.advice.lower()


@pytest.mark.parametrize(
    ("cann", "vllm"), [("8.5.0", "--vllm 0.18.0"), ("9.0.0", "--plugin 0.22.1rc1")]
)
def test_the_nearest_stack_is_nearest_by_its_cann(forge, cann, vllm):
    done = forge("plan", "--target", "ascend-a3", "--cann", cann, "--offline")
    assert (done.returncode, f"`{vllm}`" in done.stderr) == (2, True)
