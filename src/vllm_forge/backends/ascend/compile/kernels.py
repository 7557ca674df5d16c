"""Compile the plugin with CANN, by its own setup.py."""

from __future__ import annotations

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

from vllm_forge import process
from vllm_forge.backends import common
from vllm_forge.backends.ascend import recipe
from vllm_forge.backends.ascend.compile import compile_cache
from vllm_forge.backends.ascend.host import cann
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.plan import AscendPlan
from vllm_forge.backends.ascend.releases import plugin
from vllm_forge.backends.protocol import Sources
from vllm_forge.context import Context, Failure
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import BuildError, HostError
from vllm_forge.store.digest import file_sha256, toolkit_sha256, value_sha256
from vllm_forge.store.sync import sync
from vllm_forge.wheels import repair

_OPERATORS = "vllm_ascend/_cann_ops_custom/vendors"
_BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"


def _lay_out(plan: AscendPlan, sources: Sources, tree: Path) -> None:
    """With its third-party sources where the build would otherwise download them to."""
    sync(sources[plugin.NAME].path, tree)
    shutil.rmtree(tree / _OPERATORS, ignore_errors=True)  # from the user's build for another chip
    for dep in plan.deps:
        source, place = sources[dep.name].path, tree / dep.pin.place
        if place.name.endswith(".tar.gz"):
            place.parent.mkdir(parents=True, exist_ok=True)
            with tarfile.open(place, "w:gz", compresslevel=1) as tar:
                tar.add(source, place.name.removesuffix(".tar.gz"))
        else:
            shutil.rmtree(place, ignore_errors=True)
            sync(source, place)


def _users_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in recipe.load().passed_on if os.environ.get(name)}


def _environment(
    ctx: Context, plan: AscendPlan, toolkit: Cann, venv: Venv, home: Path
) -> dict[str, str]:
    # The venv comes first, since setup.py asks the `python3` of PATH where torch-npu is.
    downloads = os.environ.get(_BATCH_INVARIANT) == "1"
    env = process.environment(path=[venv.bin], network=downloads) | _users_variables()
    env = cann.environment(toolkit, env)
    if downloads:
        ctx.reporter.warn(
            f"with {_BATCH_INVARIANT}=1, the plugin's script downloads more operators without "
            "checking TLS or a hash, and installs them into CANN, outside the wheel"
        )
    if not shutil.which("bisheng", path=env["PATH"]):
        raise HostError(
            f"{toolkit.script} does not put CANN's compiler, bisheng, on PATH.",
            "Install the whole CANN toolkit, not only its run-time part.",
        )
    stubs = toolkit.home / f"{plan.request.arch}-linux/devlib"  # they stand in for the driver
    return env | {
        "ASCEND_HOME_PATH": str(toolkit.home),
        "LD_LIBRARY_PATH": ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), str(stubs)])),
        "SOC_VERSION": plan.request.target.soc_version,
        "COMPILE_CUSTOM_KERNELS": "1",
        "SETUPTOOLS_SCM_PRETEND_VERSION": plan.plugin_version,
        "SOURCE_DATE_EPOCH": repair.EPOCH,
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        # The build runs `git config --global`. Before 2.32, git heeds only HOME.
        "HOME": str(home),
        "GIT_CONFIG_GLOBAL": str(home / ".gitconfig"),
        "GIT_CEILING_DIRECTORIES": str(home.parent),
    }


def _host_tools() -> list[str]:
    """What the plugin's scripts take from the host. The version stands for GCC's parts."""
    chosen = (value for name, value in _users_variables().items() if name.endswith("_COMPILER"))
    names = (*recipe.load().host_tools, *chosen)
    found = (shutil.which(name, path=process.search_path()) for name in names)
    tools = [file_sha256(Path(path)) for path in found if path]
    return [
        *tools,
        subprocess.run(
            ["g++", "--version"], env=process.environment(), capture_output=True, check=False
        ).stdout.hex(),
    ]


def wheel(
    ctx: Context, plan: AscendPlan, sources: Sources, toolkit: Cann, venv: Venv, cuda_torch: bool
) -> Path:
    request = plan.request
    keys = [sources[name].key for name in (plugin.NAME, *(dep.name for dep in plan.deps))]
    inputs: list[object] = [keys, request.target.soc_version, toolkit.home, venv]
    compilers = [toolkit.version, _users_variables(), _host_tools()]
    inputs += [toolkit.ops, compilers, toolkit_sha256()]
    # Kept until the wheel is whole, so that an interrupted build resumes.
    folder = ctx.store.place("builds", inputs)
    advice = f"The build is in {folder}; delete that to start afresh."

    def make(out: Path) -> None:
        tree, home, ready = folder / "source", folder / "home", folder / "ready"
        env = _environment(ctx, plan, toolkit, venv, home)
        if cuda_torch:
            env["Torch_ROOT"] = str(recipe.FOLDER / "torch")
            env["FORGE_TORCH_ROOT"] = str(venv.site_packages / "torch")
        number = ["--build-number", str(request.build_number)] if request.build_number else []

        def attempt(jobs: int) -> None:
            with compile_cache.variables(ctx, home, value_sha256(compilers)) as caching:
                ctx.run(
                    [venv.python, "setup.py", "bdist_wheel", "--dist-dir", out, *number],
                    Failure(BuildError, "The plugin did not compile.", advice),
                    env=env | caching | {"MAX_JOBS": str(jobs)},
                    cwd=tree,
                )

        with ctx.store.reusing(folder):
            if not ready.exists():
                home.mkdir(parents=True, exist_ok=True)
                _lay_out(plan, sources, tree)
                ready.touch()
            common.within_memory(ctx, common.jobs(ctx, recipe.load().job_memory_mib), attempt)
            ready.unlink()
            shutil.rmtree(folder, ignore_errors=True)

    named = [*inputs, plan.plugin_version, request.build_number]
    return next(ctx.store.entry("compiled", named, make).glob("*.whl"))
