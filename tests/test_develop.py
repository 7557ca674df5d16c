"""`develop` on a tiny fork, with the real toolchain."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import tiny_vllm
from support.runs import KERNEL

from vllm_forge.store.digest import tree_sha256

pytestmark = pytest.mark.toolchain
TORCH = """
class cpu:
    get_capabilities = lambda: dict.fromkeys(["avx2", "f16c", "fma3"], True)
"""
"""The tiny torch has only what a build reads. This is what `import vllm` asks of it."""
CALL = (
    "import ctypes, os, vllm, torch\n"
    "for name in ('c10', 'torch_cpu'): ctypes.CDLL(f'{torch.__path__[0]}/lib/lib{name}.so', 256)\n"
    "print(ctypes.CDLL(os.path.dirname(vllm.__file__) + '/_C_AVX2.abi3.so').activation())"
)


class Checkout:
    def __init__(self, folder, cache, index):
        self.source, self.prefix = tiny_vllm.fork(folder / "my fork"), folder / "env"
        self.variables = {"VLLM_FORGE_CACHE": str(cache), "VLLM_FORGE_TORCH_INDEX": index}
        self.variables["VLLM_FORGE_ASCEND_INDEX"] = "none"

    def develop(self, *words, code=0):
        argv = [sys.executable, "-m", "vllm_forge", "develop", "--isa", "avx2", "--json"]
        argv += ["--source", self.source, "--prefix", self.prefix, *words]
        done = subprocess.run(argv, env=os.environ | self.variables, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    def python(self, code, **variables):
        """In the checkout, where Python would find the unsteered package first."""
        done = subprocess.run(
            [self.prefix / "bin/python", "-c", code],
            env=os.environ | variables,
            cwd=self.source,
            capture_output=True,
            text=True,
        )
        return done.stdout.strip() if done.returncode == 0 else done.stderr


@pytest.fixture(scope="module")
def made(tmp_path_factory, warm_cache, tiny):
    checkout = Checkout(tmp_path_factory.mktemp("develop"), warm_cache, tiny[1])
    checkout.first = checkout.develop()
    (next(checkout.prefix.glob("lib/*/site-packages/torch")) / "__init__.py").write_text(TORCH)
    yield checkout
    shutil.rmtree(checkout.prefix)


@pytest.fixture
def checkout(made):
    """As it was made."""
    shutil.rmtree(made.source)
    tiny_vllm.fork(made.source)
    made.develop()
    return made


def test_the_checkout_is_only_read_and_the_steering_applies(checkout):
    tiny_vllm.write(checkout.source, {"vllm.egg-info/PKG-INFO": "Name: vllm\nVersion: 0.35.0\n"})
    before = tree_sha256(checkout.source)
    assert checkout.develop()["compiled"] == []
    assert checkout.python(CALL) == "1"
    assert tree_sha256(checkout.source) == before
    assert not list(checkout.source.rglob("__pycache__"))
    version = "import importlib.metadata as m; print(m.version('vllm'))"
    assert checkout.python(version) == "0.35.0+cpu.avx2.develop" == checkout.first["version"]
    text = "import vllm; print(open(vllm.__path__[0] + '/probing.py').read())"
    assert "_cpu_variant.only_with" in checkout.python(text)


def test_a_python_edit_is_live_at_once(checkout):
    package = checkout.source / "vllm"
    (package / "__init__.py").write_text("EDITED = 1\n")
    (package / "new").mkdir()
    (package / "new/module.py").write_text("ADDED = 2\n")
    assert (
        checkout.python("import vllm.new.module as m, vllm; print(vllm.EDITED, m.ADDED)") == "1 2"
    )

    # A file that the steering rewrites, and one that it has to rewrite from now on.
    (package / "new/module.py").write_text("import torch\nX = torch.cpu._is_avx512_supported\n")
    with (package / "probing.py").open("a") as file:
        file.write("MINE = 3\n")
    text = "import vllm; print(open(vllm.__path__[0] + '/%s').read())"
    assert "only_with('avx512'" in checkout.python(text % "new/module.py")
    assert all(word in checkout.python(text % "probing.py") for word in ("MINE", "only_with"))

    shutil.rmtree(package / "new")
    assert "No module named 'vllm.new'" in checkout.python("import vllm.new")


def test_an_edit_that_defeats_the_steering_stops_the_import_until_it_is_undone(checkout):
    platform = checkout.source / "vllm/platforms/cpu.py"
    platform.write_text(tiny_vllm.PLATFORM.replace("import_kernels", "renamed"))
    assert "step `load-variant` did not take effect" in checkout.python("import vllm")
    assert "load-variant" in checkout.develop(code=5)["error"]["message"]
    platform.write_text(tiny_vllm.PLATFORM)
    assert checkout.python(CALL) == "1"


def test_a_kernel_edit_compiles_only_that_file(checkout):
    kernel = checkout.source / KERNEL
    kernel.write_text('extern "C" int activation() { return nonsense; }\n')
    assert f"{kernel}:1:" in checkout.develop(code=5)["error"]["message"]
    kernel.write_text('extern "C" int activation() { return 7; }\n')
    assert checkout.develop()["compiled"] == [KERNEL]
    assert checkout.python(CALL) == "7"


def test_the_commands_for_clangd_name_the_files_of_the_checkout(checkout):
    commands = json.loads(Path(checkout.develop()["compile_commands"]).read_bytes())
    (own,) = (each for each in commands if each["file"] == str(checkout.source / KERNEL))
    assert "-mavx2" in own["arguments"]
    assert not [word for word in own["arguments"] if "pch" in word]


def test_asan_catches_a_write_out_of_bounds_and_names_its_line(checkout):
    (checkout.source / KERNEL).write_text(
        'extern "C" int activation() {\n  volatile char* few = new char[3];\n'
        "  few[3] = 1;\n  return 1;\n}\n"
    )
    said = checkout.python(CALL, **checkout.develop("--build-type", "asan")["variables"])
    assert "heap-buffer-overflow" in said
    assert f"{checkout.source / KERNEL}:3" in said
    assert checkout.develop()["variables"] == {}
    assert checkout.python(CALL) == "1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "needs the folder"),
        (("--source", "fork.tar.gz"), "needs the folder"),
        (("--source", "fork", "--prefix", "mine"), "did not make it"),
        (("--source", "fork", "--prefix", "a b"), "has a space"),
        (("--source", "fork", "--prefix", "fork/vllm/env"), "among vLLM's own files"),
        (("--source", "mine"), "is not the source of vllm"),
    ],
)
def test_a_wrong_place_is_refused_and_nothing_is_written(forge, words, message):
    tiny_vllm.fork(Path("fork"))
    tiny_vllm.write(Path("mine"), {"notes.txt": "mine"})
    done = forge("develop", *words)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert {path.name for path in Path().iterdir()} <= {"fork", "mine", "cache"}
