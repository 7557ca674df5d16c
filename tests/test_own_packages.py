"""--with and --constraint, from the lock to an index and an installation; and `rebuild`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import installs, tiny_vllm
from support.installs import SITE
from support.upstream import Upstream, replacing
from support.wheels import make_wheel

from vllm_forge.envs import own_packages, runtime, uv
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.envs.python import Python
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog
from vllm_forge.wheels.manifest import File


def plugin(text="", requires=("vllm", "dep")):
    return make_wheel(Path("my wheels"), "acme_plugin", "1", {"acme.py": text}, requires=requires)


@pytest.fixture
def lock(context, server, monkeypatch):
    """Each package has the versions 1 and 2, and the tested lock has the first."""
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{server.url}/simple")
    for name in ("dep", "other", "fixed", "new", "triton"):
        for version in "12":
            installs.offer(server, name, version)
    Path("tested.txt").write_text("dep==1\nother==1\n")

    def run(**options):
        python, x86 = (
            Python(Path(sys.executable), f"{installs.MINOR}.0"),
            catalog.platforms()["x86_64"],
        )
        given = (
            python,
            x86,
            catalog.release("0.35.0"),
            Path("tested.txt"),
            OwnWheel("vllm", "0.35.0"),
        )
        run.text = runtime.lock(context(**options), ["dep", "other", "fixed==1"], *given)
        return " ".join(f"{name}={pin.version}" for name, pin in uv.pins(run.text).items())

    return run


def test_only_what_is_asked_for_moves(lock):
    assert lock(constraint=["Dep >= 2"]) == "dep=2 fixed=1 other=1"
    assert (
        lock(with_=["new", str(wheel := plugin())]) == "acme-plugin=1 dep=1 fixed=1 new=2 other=1"
    )
    assert ("file:" in lock.text, File.of(wheel).sha256 in lock.text) == (False, True)


def test_a_file_of_constraints_as_people_save_it(lock):
    text = "# updates\r\ndep==2 \\\r\n  --hash=sha256:00  # why\r\n\r\nunrelated>=9\r\n"
    Path("mine").write_text(text, encoding="utf-8-sig")
    assert lock(constraint=["mine"]) == "dep=2 fixed=1 other=1"
    Path("mine").write_text(text, encoding="utf-16")
    with pytest.raises(RequestError, match="not UTF-8"):
        lock(constraint=["mine"])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"constraint": ["fixed>=2"]}, r"conflicts(.|\n)*fixed"),
        ({"constraint": ["depp>=2"]}, "would not be in the lock"),
        ({"constraint": ["absent.txt"]}, "is not a file"),
        ({"with_": ["triton"]}, "would not be in the lock"),
        ({"with_": ["nowhere"]}, "nowhere"),
        ({"with_": ["dep >>"]}, "not a requirement"),
        ({"with_": ["a @ http://127.0.0.1:9/a.whl"]}, "by an address"),
        ({"with_": ["absent-1-py3-none-any.whl"]}, "no whole wheel"),
    ],
)
def test_what_cannot_be_locked_is_named(lock, options, said):
    with pytest.raises(RequestError, match=said):
        lock(**options)


@given(
    st.lists(st.from_regex(r"[a-z]{1,5}>=\d", fullmatch=True)),
    st.sampled_from(["\n", "\r\n"]),
    st.text("a #-"),
)
def test_comments_and_line_ends_change_no_constraint(texts, ending, comment):
    assert list(own_packages.lines("".join(f" {t} #{comment}{ending}" for t in texts))) == texts


@pytest.mark.slow
def test_a_private_wheel_is_installed_repaired_and_upgraded_by_its_hash(
    small_result, install, forge
):
    def result(text):
        folder, wheel = small_result(text), plugin(text)
        with (folder / "requirements.lock").open("a") as lock:
            lock.write(uv.pinned(Path(shutil.copy(wheel, folder))))
        record = json.loads((folder / "manifest.json").read_text())
        record["lock"] = File.of(folder / "requirements.lock").model_dump()
        own = {"requirements": [], "constraints": [], "wheels": [File.of(wheel).model_dump()]}
        (folder / "manifest.json").write_text(json.dumps(record | {"own_packages": own}))
        return folder

    install(first := result("first"))
    (SITE / "acme.py").unlink()
    install(first)
    assert (SITE / "acme.py").read_text() == "first"
    install(result("second"), "--upgrade")
    assert (SITE / "acme.py").read_text() == "second"
    context = Path(json.loads(forge("image", first, "--engine", "none", "--json").stdout)["path"])
    for part in ("dependencies", "result"):
        assert forge("install", context / part, "--prefix", "image").returncode == 0
    assert next(Path("image").rglob("acme.py")).read_text() == "first"


@pytest.mark.toolchain
@pytest.mark.usefixtures("tiny_index")
def test_a_result_goes_through_an_index_and_is_built_again(forge, warm_cache, server, monkeypatch):
    def run(*words, code=0):
        done = forge(*words, "--json")
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    upstream = Upstream(tiny_vllm.fork(Path("upstream").absolute()), "0.35.0")
    commit = upstream.pull_request(3, {"csrc/cpu/activation.cpp": replacing("1", "2")})
    Path("own.patch").write_text("--- /dev/null\n+++ b/vllm/own.py\n@@ -0,0 +1 @@\n+A = 1\n")
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    monkeypatch.setenv("VLLM_FORGE_VLLM_REPOSITORY", "upstream")
    own = ("--source", "upstream", "--patch", "own.patch")
    words = ("build", "--target", "cpu-x86", "--isa", "avx2", "--smoke", "audit", "--pr", 3, *own)
    plain, added = run(*words), run(*words, "--with", plugin(requires=["vllm"]))
    assert (added["wheels"], added["path"][:-8]) == (plain["wheels"], plain["path"] + "-with")
    assert (added["patches"][0]["pull_request"], added["patches"][0]["commit"]) == (3, commit)
    wheel = Path(added["path"], added["wheels"][0]["file"])
    assert commit.encode() in subprocess.check_output([sys.executable, "-c", SBOM, wheel])

    run("index", "dist", "--out", server.root / "site")
    place = next(server.root.rglob("acme_plugin*")).parent
    address = f"{server.url}/{place.relative_to(server.root)}"
    for name in (address, place):
        found = run("compare", plain["path"], name)["differences"]
        assert [part for part in found if found[part]] == ["packages"]
        assert found["packages"]["acme-plugin"] == [None, "1"]

    lacking = run("rebuild", address, code=2)["lacking"]
    assert [line.partition(":")[0] for line in lacking] == ["--source", "--patch"]
    again = run("rebuild", address, *own)
    assert (again["same"], any(again["differences"].values())) == (True, False)

    stored = Path(plain["path"], "manifest.json")
    record = json.loads(stored.read_text())
    stored.write_text(json.dumps(record | {"patches": record["patches"][1:]}))
    assert (
        "vllm/_C_AVX2.abi3.so"
        in run("rebuild", plain["path"], *own, code=6)["differences"]["files"]
    )
    (place / "manifest.json").write_text(stored.read_text())
    assert "does not match the hash" in run("install", address, code=4)["error"]["message"]


SBOM = """import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
print(*(wheel.read(name) for name in wheel.namelist() if name.endswith(".cdx.json")))
"""
