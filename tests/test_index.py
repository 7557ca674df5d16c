import html.parser
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.wheels import make_wheel
from uv import find_uv_bin

from vllm_forge import settings
from vllm_forge.network import indexes
from vllm_forge.publishing import pages
from vllm_forge.publishing.index_contents import Entry
from vllm_forge.store.digest import file_sha256
from vllm_forge.wheels import result
from vllm_forge.wheels.manifest import Manifest

pytestmark = pytest.mark.toolchain
DATA = Path(__file__).with_name("data")
HOSTILE = "\"><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}'"


@pytest.fixture
def make(make_result):
    """A result with a small wheel that says which it is."""

    def run(version="0.35.0+cpu", text="", **options):
        return make_result(
            version, files={"vllm/__init__.py": f"WHICH = {version + text!r}"}, **options
        )

    return run


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize(("shelf", "version"), [("all", "0.35.0+cpu"), ("avx2", "0.35.0+cpu.avx2")])
def test_the_pages_command_gets_its_variant_and_not_the_cuda_build(
    make, forge, server, tmp_path, installer, shelf, version
):
    make(), make("0.35.0+cpu.avx2"), make("0.34.0+cpu.avx2")
    server.offer("main", "torch", make_wheel(tmp_path, "torch", "2.14.0", {}))
    for cuda in ("0.35.0", "0.36.0"):
        server.offer("main", "vllm", make_wheel(tmp_path, "vllm", cuda, {"vllm/__init__.py": ""}))
    base = f"{server.url}/wheels"
    assert (
        forge("index", "dist", "--out", server.root / "wheels", "--base-url", base).returncode == 0
    )
    words = ["--extra-index-url", f"{base}/cpu-x86/{shelf}/simple", f"vllm=={version}"]
    assert " ".join(["pip", "install", *words]) in (server.root / "wheels/index.html").read_text()
    if installer == "pip":
        subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
        argv = [
            "venv/bin/pip",
            "--isolated",
            "--disable-pip-version-check",
            "--no-cache-dir",
            "install",
        ]
    else:
        argv = [
            find_uv_bin(),
            "--no-config",
            "--no-cache",
            "pip",
            "install",
            "--python",
            sys.executable,
        ]
    argv += ["--target", "site", "--index-url", f"{server.url}/main", *words]
    subprocess.run(argv, env={"PIP_CONFIG_FILE": "/dev/null"}, check=True)
    assert Path("site/vllm/__init__.py").read_text() == f"WHICH = {version!r}"
    assert any(path.endswith(".whl.metadata") for path, _ in server.requests)


def snapshot(folder):
    return {path: file_sha256(path) for path in Path(folder).rglob("*") if path.is_file()}


def test_old_releases_stay_and_a_name_never_gets_other_bytes(make, either):
    make("0.34.0+cpu")
    assert either("index", "dist", "--out", "dist/site").returncode == 0
    first = snapshot("dist/site")
    assert json.loads(either("index", "dist", "--out", "dist/site", "--json").stdout)["added"] == []
    assert snapshot("dist/site") == first

    make(out="later"), make("0.34.0+cpu", text="changed", out="later")
    for _ in ("with the wheel", "after it was deleted"):
        before = snapshot("dist/site")
        done = either("index", "later", "--out", "dist/site")
        assert (done.returncode, "--build-number" in done.stderr) == (2, True)
        assert snapshot("dist/site") == before
        for wheel in Path("dist/site").rglob("*.whl"):
            wheel.unlink()

    make(out="again"), make("0.34.0+cpu", text="changed", out="again", number=2)
    for folder in ("dist", "again"):
        assert either("index", folder, "--out", "dist/site").returncode == 0
    assert Path("dist/site/cpu-x86/all/simple/vllm/index.html").read_text().count("<a ") == 2


def test_a_stored_index_opens_whole(make, forge):
    Path("site").mkdir()
    shutil.copy(DATA / "index-1.json", "site/index.json")
    make()
    assert forge("index", "dist", "--out", "site").returncode == 0
    before, after = (
        json.loads(p.read_text()) for p in (DATA / "index-1.json", Path("site/index.json"))
    )
    assert after["wheels"].items() > before["wheels"].items()
    assert before["base_url"] in Path("site/index.html").read_text()


def test_hostile_text_in_a_manifest_stays_text(make, forge, tmp_path):
    check = {"name": HOSTILE, "status": "not_run", "reason": HOSTILE, "cpu": HOSTILE}
    folder = make(left_out={HOSTILE: HOSTILE}, checks=[check])
    sound = (folder / "manifest.json").read_text()
    for key, text in (("target", "../.."), ("version", HOSTILE), ("arch", HOSTILE)):
        (folder / "manifest.json").write_text(json.dumps(json.loads(sound) | {key: text}))
        assert forge("index", "dist", "--out", "a/b/site").returncode in (2, 6)
        assert not Path("a").exists()
    (folder / "manifest.json").write_text(sound)
    before = snapshot(".")
    assert forge("index", "dist", "--out", "a/b/site").returncode == 0
    assert all(
        path.parts[:3] == ("a", "b", "site") or path.parts[0] == "cache"
        for path in snapshot(".").keys() - before.keys()
    )
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(Path("a/b/site/index.html").read_text())
    assert tags.isdisjoint({"script", "img", "onerror"})
    assert "".join(texts).count(HOSTILE) >= 5


def test_what_is_not_published(make, forge):
    Path("dist").mkdir()
    assert forge("index", "dist", "--out", "site").returncode == 2
    folder = make()
    Path("mine").mkdir()
    Path("mine/index.html").write_text("mine")
    for out in ([], ["--out", "mine"], ["--out", "dist"]):
        assert forge("index", "dist", *out).returncode == 2
    record = folder / "manifest.json"
    record.write_text(record.read_text().replace('"passed"', '"failed"', 1))
    assert forge("index", "dist", "--out", "site").returncode == 6
    assert not Path("site").exists()


def test_sha256sum_accepts_a_result_after_more_checks(make, context):
    folder = make()
    result.add_checks(context().store, folder, [result.Check(name="more", status="passed")])
    check = ["sha256sum", "--check", "--strict", "SHA256SUMS"]
    assert subprocess.check_output(check, cwd=folder).count(b": OK") == 4
    (folder / "requirements.lock").write_text("changed")
    assert subprocess.run(check, cwd=folder).returncode == 1


@pytest.mark.parametrize("left_out", [{}, {"llguidance": "no grammars"}])
@pytest.mark.parametrize(
    ("lock", "needed"),
    [
        ("torch==2.10.0\n", []),
        ("torch==2.10.0+cpu\n", [indexes.TORCH_CPU_INDEX]),
    ],
)
def test_the_page_names_the_indexes_of_a_lock_and_no_password(
    make, forge, monkeypatch, lock, needed, left_out
):
    make(lock=lock, left_out=left_out)
    for name in ("TORCH_INDEX", "ASCEND_INDEX", "BASE_URL"):
        monkeypatch.setenv(f"VLLM_FORGE_{name}", "https://me:s3cret@wheels.example/a")
    assert forge("index", "dist", "--out", "site").returncode == 0
    words = Path("site/index.html").read_text().partition("<pre>")[2].splitlines()[0].split()
    extra = [words[at + 1] for at, word in enumerate(words) if word == "--extra-index-url"]
    assert [url for url in extra if not url.startswith("https://wheels.example/a/")] == needed
    assert not [path for path in snapshot("site") if b"s3cret" in path.read_bytes()]


def test_the_page_names_the_makers_index_for_an_ascend_result(tmp_path):
    record = Manifest.model_validate_json((DATA / "manifest-1-ascend.json").read_bytes())
    commands = pages._commands(Entry(record, tmp_path), "INDEX")
    assert f"--extra-index-url {settings.mirrors()['huawei']['ascend_index']} " in commands


def test_a_withdrawn_wheel_stays_withdrawn_until_it_is_put_back(make, forge):
    make(), make("0.34.0+cpu")
    assert forge("index", "dist", "--out", "site").returncode == 0
    wheel = next(Path("site").rglob("vllm-0.35.0*.whl"))
    wheel.rename("aside")
    for _ in range(2):
        assert "its wheel was withdrawn" in forge("index", "dist", "--out", "site").stderr
        page = Path("site/cpu-x86/all/simple/vllm/index.html").read_text()
        assert (wheel.exists(), "0.35.0" in page, "0.34.0" in page) == (False, False, True)
    Path("aside").rename(wheel)
    forge("index", "dist", "--out", "site")
    assert "0.35.0" in Path("site/cpu-x86/all/simple/vllm/index.html").read_text()


def test_a_linked_result_is_published_and_one_that_never_ran_is_named(make, forge):
    make("0.34.0+cpu", checks=[{"name": "generate.avx2", "status": "passed"}])
    Path("dist/linked").symlink_to(make(out="elsewhere", checks=[]))
    Path("dist/loop").symlink_to(".")
    done = forge("index", "dist", "--out", "site", "--json")
    assert len(json.loads(done.stdout)["added"]) == 2
    (warning,) = (line for line in done.stderr.splitlines() if "never generated" in line)
    assert "vllm-0.35.0" in warning
