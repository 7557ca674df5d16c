"""A third back end needs one folder, one target file and its row in the table."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT, runner
from support.wheels import repack

TOY = ROOT / "tests/support/toy_backend"


@pytest.mark.slow
def test_a_third_back_end_runs_the_shared_tasks(tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    for folder in ("src", "build_matrix", "patches", "recipes"):
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copytree(TOY, copy / "src/vllm_forge/backends/toy")
    shutil.copy(TOY / "abacus.toml", copy / "build_matrix/targets")
    table = copy / "src/vllm_forge/backends/__init__.py"
    row = '    "toy": "vllm_forge.backends.toy.backend",\n'
    table.write_text(table.read_text().replace("\n}\n", f"\n{row}}}\n", 1))
    monkeypatch.setenv("PYTHONPATH", str(copy / "src"))
    forge = runner(sys.executable, "-m", "vllm_forge")

    def said(*words):
        done = forge(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "abacus: An abacus" in said("targets")
    assert "vllm-0.35.0+toy-py3-none-any.whl" in said("plan", "--target", "abacus")
    assert "does not apply" in forge("plan", "--target", "abacus", "--isa", "avx2").stderr
    folder = Path(json.loads(said("build", "--target", "abacus", "--json"))["path"])
    assert "beads" in said("audit", folder)
    wrong = repack(
        next(folder.glob("*.whl")), tmp_path, lambda files: files.update({"vllm/beads.txt": "1"})
    )
    assert "91 beads" in forge("audit", wrong, "--target", "abacus").stderr
    doctor = forge("doctor", "--offline").stdout
    assert "on the desk" in doctor
    assert "vllm-forge build --target abacus" in doctor
    said("index", "dist", "--out", "site")
    assert "vllm==0.35.0+toy" in Path("site/index.html").read_text()
    assert "does not work for the toy" in forge("containerfile", "--target", "abacus").stderr


def test_shared_code_does_not_branch_on_a_back_end():
    package = ROOT / "src/vllm_forge"
    named = re.compile(r"""["'](ascend|ascend-\w+|cpu-x86|cpu-aarch64)["']|backend *[!=]= *["']""")
    found = {
        str(path.relative_to(package))
        for path in package.rglob("*.py")
        if not re.search(r"/backends/\w+/", str(path)) and named.search(path.read_text())
    }
    assert found <= {"backends/__init__.py", "settings.py"}, "only the table and the options may"
