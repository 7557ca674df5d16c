"""What `compare` shows, and when it calls a result changed or slower."""

import json
import math
import random
from pathlib import Path

import pytest

from vllm_forge.smoke import turns


def test_it_fits_one_screen_and_a_job_summary(forge, make_result, monkeypatch):
    many = {f"vllm/<new>{number}.py": "" for number in range(50)}
    a = make_result(lock="dep==1\nsame==1\n")
    b = make_result("0.36.0+cpu.avx2", files=many, lock="dep==2\nsame==1\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    lines = forge("compare", a, b).stdout.splitlines()
    assert (len(lines) <= 24, "packages     dep: 1 -> 2" in lines) == (True, True)
    summary = Path("summary.md").read_text()
    assert ("| packages | dep" in summary, "<new>" in summary) == (True, False)
    found = json.loads(forge("compare", a, next(b.glob("*.whl")), "--json").stdout)["differences"]
    assert (found["files"].keys() > many.keys(), found["packages"]) == (True, {})
    assert not any(json.loads(forge("compare", a, a, "--json").stdout)["differences"].values())
    assert forge("compare", a, b, "--fail-on", "speed").returncode == 2


@pytest.mark.parametrize(
    ("second", "changed"),
    [
        ([(1, -0.5), (2, -1.0001)], False),
        ([(1, -0.5), (2, -1.01)], True),
        ([(1, -0.5), (3, -1.0)], True),
        ([(1, math.nan), (2, -1.0)], True),
    ],
)
def test_answers(second, changed):
    assert turns.compare_answers([[(1, -0.5), (2, -1.0)]], [second])["changed"] is changed


@pytest.mark.parametrize(("ratio", "slower"), [(0.7, False), (1, False), (1.2, True)])
def test_a_slowdown_shows_through_a_changing_load(ratio, slower):
    seeded = random.Random(0)
    for _ in range(50):
        loads = [seeded.uniform(1, 3) for _ in range(turns.ROUNDS)]
        a, b = (
            [100 / load / each * seeded.gauss(1, 0.04) for load in loads] for each in (1, ratio)
        )
        assert turns.compare_speeds(a, b)["slower"] is slower
