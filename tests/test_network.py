"""Mirrors, proxies and a company's CA, through the command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import tiny_vllm
from support.loopback import Server
from support.mirror import Mirror

from vllm_forge import indexes, network, process, settings
from vllm_forge.errors import RequestError

X86 = ("--target", "cpu-x86", "--isa", "avx2")


@pytest.fixture
def mirror(tmp_path):
    users = settings.load({})
    sources = indexes.main_index(users), indexes.conda_channel(users)
    with Mirror(tmp_path / "mirror", *sources) as running:
        yield running


@pytest.mark.parametrize("name", settings.mirrors())
def test_a_preset_fills_in_what_is_not_set(name, monkeypatch):
    monkeypatch.delenv("VLLM_FORGE_TORCH_INDEX")
    monkeypatch.delenv("VLLM_FORGE_INDEX_URL", raising=False)
    chosen = settings.load({"mirror": name, "conda_channel": "http://ours"})
    assert name in indexes.main_index(chosen)
    assert (chosen.conda_channel, chosen.torch_index != "auto") == ("http://ours", True)
    assert chosen.python_mirror and chosen.model_endpoint


@pytest.mark.toolchain
@pytest.mark.usefixtures("tiny_index")
def test_a_build_through_a_faulty_mirror_with_a_private_ca_and_a_password(
    forge, mirror, monkeypatch
):
    address = mirror.protect("me", "s3cret/@")
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{address}/simple")
    monkeypatch.setenv("VLLM_FORGE_CONDA_CHANNEL", f"{address}/conda")
    words = ("build", *X86, "--source", tiny_vllm.fork(Path("fork")), "--smoke", "audit", "--json")
    refused = forge(*words)
    assert (refused.returncode, "CERTIFICATE_VERIFY_FAILED" in refused.stderr) == (4, True)

    monkeypatch.setenv("VLLM_FORGE_CA_BUNDLE", str(mirror.ca))
    # The first is our own download, and the second is uv's.
    mirror.faults = {"/gxx_impl": [503, "drop"], "/files/ninja": [503, "drop"]}
    done = forge(*words)
    assert done.returncode == 0, done.stderr
    assert not any(mirror.faults.values())
    assert any("/gxx_impl" in path and resumed for path, resumed in mirror.requests)
    folder = Path(json.loads(done.stdout)["path"])
    kept = [*Path("cache/logs").iterdir(), *(p for p in folder.iterdir() if p.suffix != ".whl")]
    said = [refused.stdout, refused.stderr, done.stdout, done.stderr]
    assert "s3cret" not in "".join([*said, *map(Path.read_text, kept)])

    mirror.requests.clear()
    Path("fork/vllm/new.py").touch()
    assert forge(*words, "--offline").returncode == 0
    assert mirror.requests == []


def test_the_ca_reaches_every_kind_of_child(mirror):
    fetch = "import sys, urllib.request as r; r.urlopen(sys.argv[1])"
    children = (
        ["git", "ls-remote", f"{mirror.url}/conda/x.git"],
        [sys.executable, "-c", fetch, f"{mirror.url}/conda/x"],
    )

    def complaints(**options):
        with network.configured(settings.load(options)):
            env = process.environment(network=True) | {"GIT_TERMINAL_PROMPT": "0"}
            runs = [subprocess.run(c, env=env, capture_output=True, text=True) for c in children]
        return ["certificate" in run.stderr.lower() for run in runs]

    assert complaints() == [True, True]
    assert complaints(ca_bundle=mirror.ca) == [False, False]
    mirror.ca.write_text(mirror.ca.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert complaints(ca_bundle=mirror.ca) == [False, False]


def test_a_ca_file_that_is_none_is_named():
    Path("company.cer").write_bytes(b"\x30\x82\x01")
    for name in ("company.cer", "absent.pem"):
        chosen = settings.load({"ca_bundle": name})
        with pytest.raises(RequestError, match=name), network.configured(chosen):
            pass


def test_downloads_go_through_the_proxy(forge, server, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower() == "no_proxy"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{server.url}/simple")
    with Server(tmp_path / "proxy") as proxy:
        monkeypatch.setenv("VLLM_FORGE_PROXY", proxy.url)
        assert forge("env", *X86).returncode == 4
    assert [path for path, _ in proxy.requests] == [f"{server.url}/simple/vllm/"]
    assert server.requests == []
