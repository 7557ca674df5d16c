"""Bundles of the tiny vLLM, used with no network and an empty cache."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from backports import tarfile
from support import tiny_vllm
from support.loopback import Server

from vllm_forge import data
from vllm_forge.bundles import contents, wheels
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog
from vllm_forge.store import download
from vllm_forge.store.cache import BundleFiles
from vllm_forge.wheels import elf

STORED = Path(__file__).with_name("data") / "bundle-1.json"
X86 = ("--target", "cpu-x86", "--isa", "avx2")
PATCH = "--- /dev/null\n+++ b/vllm/added.py\n@@ -0,0 +1 @@\n+ADDED = True\n"


def cut_off():
    """The command prefix that takes the network away, where this machine allows that."""
    command = ["unshare", "--map-root-user", "--net"]
    usable = shutil.which("unshare") and not subprocess.run([*command, "true"]).returncode
    return command if usable else []


@pytest.fixture(scope="module")
def make(tmp_path_factory, warm_cache, toolchain, arm_toolchain):
    """Write a bundle of the tiny vLLM, whose torch comes from a flat page without hashes."""
    folder = tmp_path_factory.mktemp("bundles")
    (folder / "added.patch").write_text(PATCH)
    with Server(folder / "served") as server:
        names = [
            tiny_vllm.torch_wheel(server.root, each).name for each in (toolchain, arm_toolchain)
        ]
        (server.root / "index.html").write_text("".join(f'<a href="{n}">{n}</a>' for n in names))
        env = os.environ | {
            "VLLM_FORGE_CACHE": str(warm_cache),
            "VLLM_FORGE_TORCH_INDEX": f"flat+{server.url}/",
        }

        def run(name, *words):
            source = ("--source", tiny_vllm.fork(folder / "fork"), "--patch", "added.patch")
            program = Path(sys.executable).with_name("vllm-forge")
            argv = [program, "bundle", *words, *source, "--out", name]
            subprocess.run(argv, env=env, cwd=folder, check=True)
            shutil.rmtree(folder / "fork")
            return folder / name

        yield run


@pytest.fixture(scope="module")
def packed(make):
    return make("x86.tar", *X86)


@pytest.mark.toolchain
def test_the_launcher_builds_with_nothing_but_the_bundle(packed, tmp_path):
    (top := tmp_path / "far away").mkdir()
    subprocess.run(["tar", "-xf", packed, "-C", top], check=True)
    argv = [*cut_off(), top / "vllm-forge-bundle/vllm-forge", "build", "--smoke", "audit", "--json"]
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "VLLM_FORGE_ENV": "conda"}
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    record = json.loads(done.stdout)
    assert record["version"].startswith("0.35.0+cpu.avx2.p")
    assert record["torch"] == {"version": "2.14.0+cpu", "flavour": "cpu"}
    with zipfile.ZipFile(Path(record["path"], record["wheels"][0]["file"])) as wheel:
        assert "vllm/added.py" in wheel.namelist()


@pytest.mark.toolchain
def test_what_a_bundle_lacks_or_has_damaged_is_named_and_never_fetched(
    forge, packed, server, monkeypatch
):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", server.url)
    monkeypatch.setenv("VLLM_FORGE_CONDA_CHANNEL", server.url)
    plan = json.loads(forge("plan", "--bundle", packed, "--json").stdout)
    assert all(item["cached"] for item in plan["downloads"])
    lacking = forge("env", "--bundle", packed, "--python", "3.11", "--env", "conda")
    assert (lacking.returncode, "The bundle does not hold" in lacking.stderr) == (4, True)
    # Outside the cache, which would unpack its own copy again.
    unpacked = next(Path("cache/bundles").glob("*/tree")).rename("unpacked")
    next(unpacked.glob("files/gxx_impl*")).write_text("damaged")
    damaged = forge("env", "--bundle", unpacked)
    assert (damaged.returncode, "is damaged" in damaged.stderr) == (4, True)
    assert server.requests == []


@pytest.mark.toolchain
def test_a_bundle_for_another_architecture(forge, make):
    packed = make("out/arm.tar.gz", "--target", "cpu-aarch64", "--onednn", "none")
    with tarfile.open(packed, "r:gz") as tar:
        tar.extractall(filter="data")
    top = Path("vllm-forge-bundle")
    for program in ("python/bin/python", "toolkit/bin/uv", "toolkit/bin/patchelf"):
        with (top / program).open("rb") as file:
            assert elf.inspect(file).arch == "aarch64"
    names = [path.name for path in (top / "files").iterdir()]
    assert not [name for name in names if "x86_64" in name]
    assert any(name.startswith("gxx_impl_linux-aarch64") for name in names)
    done = forge("build", "--bundle", top)
    assert (done.returncode, "bundle --arch x86_64" in done.stderr) == (3, True)


@pytest.mark.toolchain
def test_an_extra_installs_from_the_bundle(forge, make, tmp_path):
    subprocess.run(["tar", "-xf", make("bench.tar", *X86, "--extra", "bench")], check=True)
    launcher = [*cut_off(), "vllm-forge-bundle/vllm-forge"]
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "VLLM_FORGE_ENV": "conda"}
    built = subprocess.check_output([*launcher, "build", "--smoke=audit", "--json"], env=env)
    words = ["install", json.loads(built)["path"], "--other-host"]
    subprocess.run([*launcher, *words], env=env, check=True)
    subprocess.run(["vllm-env/bin/python", "-c", "import pandas"], check=True)


def test_the_wheel_that_fits_best_is_preferred():
    ranks = {str(tag): rank for tag, rank in wheels.preference("3.12", "aarch64", "2.28").items()}
    order = [
        "cp312-cp312-manylinux_2_28_aarch64",
        "cp39-abi3-manylinux2014_aarch64",
        "py3-none-any",
    ]
    assert sorted(order, key=ranks.get) == order
    assert "cp312-cp312-manylinux_2_31_aarch64" not in ranks


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["bundle", *X86], "--out NAME.tar"),
        (["bundle", *X86, "--out", f"{os.devnull}/a.tar"], "Cannot write"),
        (["bundle", *X86, "--out", "a.zip"], "tar archive"),
        (["bundle", *X86, "--arch", "aarch64", "--out", "a.tar"], "x86_64"),
        (["build", "--bundle", "absent.tar"], "not a bundle"),
        (["build", "--bundle", "."], "bundle.json"),
    ],
)
def test_a_wrong_request_exits_2(forge, words, named):
    done = forge(*words)
    assert (done.returncode, named in done.stderr) == (2, True)


def test_a_version_1_bundle_opens_whole(tmp_path):
    shutil.copy(STORED, "bundle.json")
    assert json.loads(contents.read(tmp_path, tmp_path).model_dump_json()) == json.loads(
        STORED.read_text()
    )
    Path("bundle.json").write_text(STORED.read_text().replace('"isa"', '"out"'))
    with pytest.raises(RequestError, match="options"):
        contents.read(tmp_path, tmp_path)


def test_a_bundle_is_built_with_its_own_locks(forge, context, monkeypatch):
    monkeypatch.setattr(catalog, "_bundled_locks", None)  # so that it is put back afterwards
    arch = context().host.arch
    locks = {"build-tools.txt": "cmake==0.1\n"}
    for name in (f"python-3.12-{arch}.toml", f"toolchain-{arch}.toml"):
        locks[name] = (data.LOCKS / name).read_text().replace('file = "', 'file = "older-')
    tiny_vllm.write(Path("old/toolkit/vllm_forge/_data/build_matrix/locks"), locks)
    options = {"target": "cpu-x86" if arch == "x86_64" else "cpu-aarch64", "python": "3.12"}
    record = json.loads(STORED.read_text()) | {"arch": arch, "options": options}
    Path("old/bundle.json").write_text(json.dumps(record))
    plan = json.loads(forge("plan", "--bundle", "old", "--env", "conda", "--json").stdout)
    older = {item["part"] for item in plan["downloads"] if item["file"].startswith("older-")}
    assert older == {"python", "toolchain"}
    contents.use(context(bundle="old"))
    assert catalog.build_tools_lock().read_text() == "cmake==0.1\n"


def test_two_architectures_may_give_a_package_one_file_name(context, tmp_path):
    texts = {"arm/mutex.conda": "arm", "x86/mutex.conda": "x86", "again/mutex.conda": "arm"}
    named = download.name_for_bundle(tiny_vllm.write(tmp_path, texts) / name for name in texts)
    for name, (path, _) in named.items():
        shutil.copy(path, name)
    store = context(offline=True).store
    store.bundle = BundleFiles(tmp_path, {name: sha256 for name, (_, sha256) in named.items()}, "")
    found = [download.download(store, "mutex.conda", h, None, None) for _, h in named.values()]
    assert [path.read_text() for path in found] == ["arm", "x86"]
