import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from conftest import ROOT

from vllm_forge import settings
from vllm_forge.backends.ascend import schema as ascend
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.network.indexes import TORCH_CPU_INDEX


@pytest.fixture
def jobs(forge):
    return lambda *words: json.loads(forge("matrix", "--json", *words).stdout)["include"]


def test_every_target_has_a_job_and_no_workflow_lists_them(jobs):
    rows = jobs()
    assert {row["target"] for row in rows} == {*cpu.targets(), *ascend.targets()}
    assert len({row["name"] for row in rows}) == len(rows)
    release = (ROOT / ".github/workflows/release.yml").read_text()
    assert not any(row["target"] in release for row in rows)
    assert set(re.findall(r"\bmatrix\.(\w+)", release)) <= rows[0].keys()


def test_each_cpu_job_plans_and_hosted_x86_needs_avx2_alone(jobs, forge):
    for row in jobs("--target", "cpu-*"):
        options = [
            f"--{name}={row[name]}" for name in ("target", "vllm", "isa", "onednn") if row[name]
        ]
        assert forge("plan", *options).returncode == 0
        assert not any("avx512" in check for check in row["required_checks"])


def test_a_tag_chooses_the_release_and_the_build_number(jobs):
    assert {row["task"] for row in jobs("--release", "vllm-0.35.0")} == {"build"}
    rows = jobs("--release", "vllm-0.18.0-3", "--arch", "aarch64")
    assert {(r["kernels"], r["build_number"], r["runner"]) for r in rows} == {
        ("source", "3", "ubuntu-24.04-arm")
    }


@pytest.mark.parametrize(
    "option", ["--release=v1", "--release=vllm-0.1", "--target=cuda", "--vllm=x"]
)
def test_no_job_is_an_error(either, option):
    assert either("matrix", option).returncode == 2


def test_the_actions_variables_are_settings():
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    names = re.findall(r"VLLM_FORGE_(\w+)", json.dumps(steps))
    assert names
    fields = {name.rstrip("_") for name in settings.Settings.model_fields}
    assert {name.lower() for name in names} <= fields


def test_a_newer_release_is_final_and_has_its_source(forge, server, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", server.url)
    (server.root / "vllm").mkdir()
    page = '<a href="a" data-yanked="">vllm-99.0.tar.gz</a><a href="b">vllm-98.0rc1.tar.gz</a>'
    page += '<a href="c">vllm-97.0-py3-none-any.whl</a><a href="d">vllm-0.35.0.tar.gz</a>'
    for more, found in (("", None), ('<a href="e">vllm-96.0.tar.gz</a>', "96.0")):
        (server.root / "vllm/index.html").write_text(page + more)
        assert json.loads(forge("newer", "--json").stdout)["vllm"] == found


def test_in_github_actions_an_error_is_unfolded_and_summarised(forge, server, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", server.url + "/<b>|")
    said = forge("build", "--target", "cpu-x86").stderr
    assert said.index("::group::fetch") < said.index("::endgroup::") < said.index("error: ")
    forge("probe", server.url)
    summary = Path("summary.md").read_text()
    assert "does not have" in summary
    assert "<b>" not in summary
    assert "| serve&#46;health | ❌ failed |" in summary


@pytest.mark.parametrize(
    ("private", "attest", "results", "ran"),
    [
        (False, "", {}, ["attest", "index"]),
        (True, "", {}, ["index"]),
        (True, "true", {"npu": "success"}, ["attest", "index"]),
        (False, "", {"attest": "failure"}, ["attest"]),
        (True, "", {"build": "failure"}, []),
        (True, "", {"npu": "failure"}, []),
        (True, "", {"npu": "cancelled"}, []),
    ],
)
def test_only_what_passed_is_published_even_if_private(private, attest, results, ran):
    workflow = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())["jobs"]
    results, found = {"build": "success", "npu": "skipped", "attest": "success"} | results, []
    for name in ("attest", "index"):
        words = {f"needs.{job}.result": repr(results[job]) for job in workflow[name]["needs"]}
        words |= {"github.event.repository.private": str(private), "vars.ATTEST": repr(attest)}
        words |= {"cancelled()": "False", "&&": "and", "||": "or", "!": "not "}
        condition = workflow[name]["if"]
        for theirs, ours in words.items():
            condition = condition.replace(theirs, ours)
        if eval(condition):
            found.append(name)
        else:
            results[name] = "skipped"
    assert found == ran


@pytest.mark.parametrize(
    ("settings", "variable", "used"),
    [
        ("# mirror = 'tuna'", "", TORCH_CPU_INDEX),
        ("", "none", "none"),
        ("\ufefftorch_index = 'none'", "", ""),
        ("mirror = 'tuna'", "", ""),
    ],
)
def test_the_action_names_a_torch_index_unless_the_user_has(settings, variable, used):
    script = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]["run"]
    Path("vllm-forge.toml").write_text(settings)
    shown = 'vllm-forge() { printf %s "$VLLM_FORGE_TORCH_INDEX"; }\n'
    env = {"PATH": os.defpath, "VLLM_FORGE_TORCH_INDEX": variable}
    assert subprocess.check_output(["bash", "-ec", shown + script], env=env, text=True) == used


def test_the_index_is_deployed_after_its_push():
    job = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())["jobs"]["index"]
    script = job["steps"][-1]["run"]
    assert job["permissions"]["pages"] == "write"
    assert script.index("git push") < script.index("/pages/builds")
