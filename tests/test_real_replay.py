"""A whole `--kernels source` build and its installation, with a stand-in for CANN.

It tests our code against the plugin's real scripts. It says nothing of how a device computes.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support import cann as stand_in
from support import huawei, replay
from support.cann import ARCH
from support.listed import listed_stack
from test_ascend_source import own_deps

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.host import cann, launcher
from vllm_forge.backends.ascend.releases import published
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import HostError
from vllm_forge.sources import listing

pytestmark = [pytest.mark.result, pytest.mark.usefixtures("users_cache")]

IMPORTS = """
import torch_npu, vllm_ascend.vllm_ascend_C
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
print(type(current_platform).__name__)
"""


# The main index has no wheel of any 0.30 plugin. That of 0.26.0rc1 is for the same torch.
@pytest.mark.parametrize(("vllm", "binaries"), [("0.23.0", "0.23.0"), ("0.30.0", "0.26.0rc1")])
def test_build_install_and_import(
    forge, context, server, toolchain, tmp_path, monkeypatch, vllm, binaries
):
    ctx, stack, root = context(), listed_stack(vllm).stack, tmp_path / "Ascend"
    wheels = published.release(ctx, binaries)[1]
    wheel = published.wheel(ctx, schema.targets()["ascend-910b"], binaries, wheels, "3.12", ARCH)
    operators = set(stack.operators["ascend910b"]) - set(stack.ai_cpu_operators)
    compiler = replay.install(
        root, stack.cann, listing.fetch(ctx, published.NAME, wheel), operators
    )
    monkeypatch.setenv("CXX_COMPILER", str(compiler))
    monkeypatch.setenv("VLLM_FORGE_ASCEND_INDEX", huawei.index(server))
    monkeypatch.setenv("VLLM_FORGE_CANN", str(root))
    deps = [f"--dep={each}" for each in own_deps(vllm)]
    done = forge("build", "--target=ascend-910b", "--require-smoke", "--json", *deps)
    assert done.returncode == 0, done.stderr
    made = json.loads(done.stdout)
    assert (made["vllm"], made["plugin"]["kernels"], made["unresolved"]) == (vllm, "source", [])
    passed = {check["name"] for check in made["checks"] if check["status"] == "passed"}
    assert {name for name in passed if not name.startswith("audit.")} == {"kernels.platform"}

    monkeypatch.setenv("PATH", f"{stand_in.npu_smi(root, '910B3')}:{os.environ['PATH']}")
    done = forge("install", made["path"], "--json")
    assert done.returncode == 0, done.stderr
    venv, toolkit = Venv(Path("vllm-env").absolute()), cann.find(ARCH, root)
    assert not Path(json.loads(done.stdout)["compiler"]).is_relative_to(venv.root)
    replay.add_libraries(toolkit.home, venv.site_packages)
    env = cann.environment(toolkit, {"PATH": os.defpath, "HOME": str(tmp_path)})
    imported = subprocess.run([venv.python, "-c", IMPORTS], env=env, capture_output=True, text=True)
    assert imported.stdout.endswith("NPUPlatform\n"), imported.stderr

    if (
        vllm == "0.23.0" and not (venv.root / "vllm-forge/python").exists()
    ):  # with its own libstdc++
        monkeypatch.setattr(launcher, "compiler", lambda _: toolchain.tool("g++"))
        with pytest.raises(HostError, match=r"does not load here[\s\S]*(GLIBCXX|CXXABI)_"):
            launcher.check(ctx, venv, toolkit)
