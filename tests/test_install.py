"""`install`, `image` and the refusals of `serve`, on a tiny vLLM's result."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from support.cann import write
from support.models import LLAMA_8B

pytestmark = pytest.mark.toolchain


@pytest.fixture
def result(build, warm_cache, tiny_index, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    return build()[0]


def edit(result, **changes):
    record = json.loads((result / "manifest.json").read_text())
    for name, value in changes.items():
        (record if name in record else record["requires"])[name] = value
    (result / "manifest.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({"cpu_flags": ["avx2", "avx9000"]}, 3, "lacks avx9000"),
        ({"arch": "aarch64"}, 3, "is for aarch64"),
        ({"lock_glibc": "2.99"}, 3, "glibc 2.99"),
        ({"unresolved": ["triton-ascend==3.2.2"]}, 2, "lacks triton-ascend"),
        ({"target": "ascend-910b", "cann": "9.1.0"}, 3, "no NPU"),
    ],
)
def test_a_result_that_cannot_run_here_is_refused_first(result, forge, changes, code, named):
    edit(result, **changes)
    done = forge("install", result)
    assert (done.returncode, named in done.stderr) == (code, True)
    assert not Path("vllm-env").exists()


def test_nothing_of_the_users_is_replaced(result, forge):
    write(Path("mine/notes.txt"), "text")
    for prefix in ("mine", "mine/notes.txt", "a space"):
        assert forge("install", result, "--prefix", prefix).returncode == 2
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def test_an_environment_stands_alone_and_serve_refuses_what_cannot_work(result, forge, warm_cache):
    assert "Run `install" in forge("serve", "model").stderr
    # The tiny torch cannot be imported, so its kernels do not load; nor may that count as done.
    assert forge("install", result, "--env", "conda").returncode == 3
    assert "Run `install" in forge("serve", "model").stderr
    done = forge("install", result, "--env", "conda", "--other-host", "--json")
    assert done.returncode == 0, done.stderr
    links = [path.resolve() for path in Path("vllm-env").rglob("*") if path.is_symlink()]
    assert links
    assert not any(path.is_relative_to(warm_cache) for path in links)
    compile_it = ["vllm-env/bin/g++", "-fopenmp", "-shared", "-fPIC", "-xc++", "-", "-o", "out.so"]
    subprocess.run(compile_it, input=b"#include <omp.h>\n#include <vector>", env={}, check=True)
    write(Path("vllm-env/mine"), "text")
    assert forge("install", result).returncode == 0
    assert Path("vllm-env/mine").exists()

    write(Path("model/config.json"), json.dumps(LLAMA_8B | {"num_hidden_layers": 100_000}))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Cannot listen" in forge("serve", "model", "--port", port).stderr
    done = forge("serve", "model", "--port", port, "--json")
    assert (done.returncode, json.loads(done.stdout)["fit"]["fits"]) == (3, False)


ECHO = """#!/bin/sh
printf '[%s]\\n' "$@" "$LD_PRELOAD" "$VLLM_CPU_OMP_THREADS_BIND"
echo 'RuntimeError: operator torchvision::nms does not exist'; exit 1
"""


def test_further_arguments_arrive_whole_and_win(result, either):
    shutil.copy(result / "manifest.json", write_environment())
    write(
        Path("model/config.json"), json.dumps(LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 9})
    )
    further = ("--max_model_len=1K", "--chat-template", "a 'b' $c", "--json", "--port", "18123")
    done = either("serve", "model", "--", *further)
    words = [line[1:-1] for line in done.stderr.splitlines() if line.startswith("[")]
    assert (done.returncode, done.stdout) == (3, "")
    assert tuple(words[-8:-2]) == further
    assert "--host=127.0.0.1" in words
    assert not any(word.startswith(("--max-model-len", "--port=")) for word in words)
    assert words[-2].endswith("lib/libiomp5.so")
    assert "as a result's lock does" in done.stderr


def write_environment():
    write(Path("vllm-env/bin/vllm"), ECHO)
    write(Path("vllm-env/bin/python"), "#!/bin/sh\nexit 1\n")
    write(Path("vllm-env/lib/python3.12/site-packages/file"), "")
    write(Path("vllm-env/lib/libiomp5.so"), "")
    Path("vllm-env/vllm-forge").mkdir()
    return "vllm-env/vllm-forge"


def test_an_image_is_built_by_the_engine_that_answers(result, forge, monkeypatch, tmp_path):
    write(tmp_path / "bin/docker", "#!/bin/sh\nexit 1\n")
    write(tmp_path / "bin/podman", f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    edit(result, version="1\nRUN evil")
    made = json.loads(forge("image", result, "--json").stdout)
    assert (made["engine"], made["tag"]) == ("podman", "vllm:cpu-x86-0.35.0-cpu.avx2-x86_64")
    assert Path("calls").read_text().splitlines()[1].endswith(f"settings.toml {made['path']}")
    assert "\nRUN evil" not in Path(made["path"], "Containerfile").read_text()
    copied = json.loads(forge("audit", Path(made["path"], "result"), "--json").stdout)["checks"]
    assert [check["name"] for check in copied if check["status"] != "passed"] == ["audit.manifest"]
    assert forge("image", result, "--engine", "docker").returncode == 3
    assert forge("image", result, "--engine", "none", "--base", "a\nRUN evil").returncode == 2
