"""Mirrors, proxies and a company's CA, through the command line."""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from support import tiny_vllm
from support.loopback import Server
from support.mirror import Mirror
from support.socks import Socks
from support.wheels import make_wheel
from test_fit import LLAMA_8B

from vllm_forge import network, process, settings
from vllm_forge.envs import conda, uv
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import DownloadError, RequestError
from vllm_forge.installing.installation import Installation
from vllm_forge.matrix.schema import CondaLock, CondaPackage
from vllm_forge.network import indexes
from vllm_forge.serving import launch
from vllm_forge.sources import listing
from vllm_forge.wheels.manifest import Manifest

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
    assert (chosen.conda_channel, chosen.conda_fallback) == ("http://ours", None)
    assert chosen.torch_index.rstrip("/").endswith("/cpu")
    monkeypatch.delenv("VLLM_FORGE_CONDA_CHANNEL", raising=False)
    preset = settings.load({"mirror": name})
    assert preset.conda_fallback not in (None, preset.conda_channel)
    assert chosen.python_mirror and chosen.model_endpoint


@pytest.mark.toolchain
@pytest.mark.usefixtures("tiny_index")
def test_a_build_through_a_faulty_mirror_with_a_private_ca_and_a_password(
    forge_process, mirror, monkeypatch
):
    address = mirror.protect("me", "s3cret/@")
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{address}/simple")
    monkeypatch.setenv("VLLM_FORGE_CONDA_CHANNEL", f"{address}/conda")
    words = ("build", *X86, "--source", tiny_vllm.fork(Path("fork")), "--smoke", "audit", "--json")
    refused = forge_process(*words)
    assert (refused.returncode, "CERTIFICATE_VERIFY_FAILED" in refused.stderr) == (4, True)

    monkeypatch.setenv("VLLM_FORGE_CA_BUNDLE", str(mirror.ca))
    # The first is our own download, and the second is uv's.
    mirror.faults = {"/gxx_impl": [503, "drop"], "/files/ninja": [503, "drop"]}
    done = forge_process(*words)
    assert done.returncode == 0, done.stderr
    assert not any(mirror.faults.values())
    assert any("/gxx_impl" in path and resumed for path, resumed in mirror.requests)
    folder = Path(json.loads(done.stdout)["path"])
    kept = [*Path("cache/logs").iterdir(), *(p for p in folder.iterdir() if p.suffix != ".whl")]
    said = [refused.stdout, refused.stderr, done.stdout, done.stderr]
    assert "s3cret" not in "".join([*said, *map(Path.read_text, kept)])

    mirror.requests.clear()
    Path("fork/vllm/new.py").touch()
    assert forge_process(*words, "--offline").returncode == 0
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


@pytest.mark.parametrize("fault", ["absent", "other bytes", "forbidden"])
def test_the_second_conda_mirror_stands_in(context, server, fault):
    tiny_vllm.write(server.root, {"second/noarch/a.conda": "right"})
    if fault == "other bytes":
        tiny_vllm.write(server.root, {"first/noarch/a.conda": "wrong"})
    sha256 = hashlib.sha256(b"right").hexdigest()
    package = CondaPackage(
        file="a.conda", sha256=sha256, size=5, name="a", version="1", subdir="noarch"
    )
    lock = CondaLock(schema_version=1, subdir="noarch", specs=(), packages=(package,))
    server.faults = [403, 403] if fault == "forbidden" else []
    first = {"conda_channel": f"{server.url}/first"}
    with pytest.raises(DownloadError) as raised:
        conda.download_all(context(**first), lock, "a")
    assert ("proxy blocks" in raised.value.advice) == (fault == "forbidden")
    ctx = context(**first, conda_fallback=f"{server.url}/second/")
    assert [path.read_text() for path in conda.download_all(ctx, lock, "a")] == ["right"]


def test_our_requests_name_us_and_a_403_is_explained(context, forge, server, monkeypatch):
    monkeypatch.setattr(indexes, "TORCH_CPU_INDEX", server.url)
    for name in ("INDEX_URL", "CONDA_CHANNEL"):
        monkeypatch.setenv(f"VLLM_FORGE_{name}", server.url)
    server.faults = [403] * 20
    assert uv.torch_index(context(torch_index="auto")) is None
    with pytest.raises(DownloadError) as raised:
        listing.files(context(), server.url, "vllm")
    assert "proxy blocks" in raised.value.advice
    assert "proxy blocks" in forge("doctor").stderr
    assert "proxy or firewall" in forge("probe", server.url).stderr
    assert {agent.partition("/")[0] for agent in server.agents} == {"vllm-forge"}


class _Hub(BaseHTTPRequestHandler):
    """A mirror that passes on Hugging Face's word that a file is in Xet too."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        if "/resolve/" not in self.path:
            return self.send_error(404)
        body = json.dumps(LLAMA_8B).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("X-Xet-Hash", "2" * 64)
        self.send_header("X-Xet-Refresh-Route", f"{self.server.url}/xet")
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("HF_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    with Server(tmp_path / "hub", _Hub) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        yield running


def served_environment(ctx):
    stored = Path(__file__).with_name("data") / "manifest-1.json"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "served"], check=True)
    venv = Venv(Path("served").absolute())
    with network.configured(ctx.settings):
        installed = Installation(venv, Manifest.model_validate_json(stored.read_bytes()))
        return venv, launch.environment(ctx, installed)


@pytest.mark.parametrize("variable", ["HF_ENDPOINT", "VLLM_FORGE_MODEL_ENDPOINT"])
def test_xet_does_not_go_around_a_model_mirror(forge_process, context, hub, monkeypatch, variable):
    monkeypatch.delenv("HF_ENDPOINT")
    assert "HF_HUB_DISABLE_XET" not in served_environment(context())[1]
    monkeypatch.setenv(variable, hub.url)
    done = forge_process("fit", "a/b")
    assert done.returncode == 0, done.stderr
    assert not [path for path in hub.requests if "xet" in path]
    assert served_environment(context())[1]["HF_HUB_DISABLE_XET"] == "1"
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    assert served_environment(context())[1]["HF_HUB_DISABLE_XET"] == "0"


@pytest.mark.parametrize(
    ("variable", "scheme"),
    [("all_proxy", "socks5"), ("ALL_PROXY", "socks"), ("VLLM_FORGE_PROXY", "socks5h")],
)
def test_the_toolkit_works_through_a_socks_proxy(forge_process, hub, monkeypatch, variable, scheme):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", hub.url)
    with Socks(hub) as proxy:
        monkeypatch.setenv(variable, proxy.url.replace("socks5", scheme))
        done = forge_process("fit", "a/b")
        assert (done.returncode, set(proxy.requests)) == (0, {hub.server_port}), done.stderr
        proxy.requests.clear()
        assert "does not have" in forge_process("env", *X86).stderr
        assert proxy.requests


def test_uv_and_an_environment_without_socks_clients_work_through_one(
    context, hub, server, monkeypatch, tmp_path
):
    with Socks(hub) as proxy:
        monkeypatch.setenv("all_proxy", proxy.url)
        venv, env = served_environment(context())
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if "socks" not in path.name.lower() and path.suffix != ".pth":
                (venv.site_packages / path.name).symlink_to(path)
        for code in (
            "import huggingface_hub as hub; hub.hf_hub_download('a/b', 'config.json')",
            f"import requests; requests.get('{hub.url}')",
        ):
            proxy.requests.clear()
            subprocess.run([venv.python, "-c", code], env=env, check=True)
            assert proxy.requests
    sha256 = server.offer("", "a", make_wheel(tmp_path, "a", "1", {"a.py": ""}))
    options = ["--target", tmp_path / "site"]
    with Socks(server) as proxy:
        ctx = context(proxy=proxy.url, index_url=server.url)
        with network.configured(ctx.settings):
            uv.install_lock(ctx, venv.python, f"a==1 --hash=sha256:{sha256}", "a", options=options)
        assert proxy.requests
