"""All that a smoke test needs apart from the wheel."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.envs import emulator, runtime, socks, toolchain, uv
from vllm_forge.envs.emulator import Emulator
from vllm_forge.envs.python import Python
from vllm_forge.envs.toolchain import Toolchain
from vllm_forge.errors import CheckError, DownloadError, HostError, RequestError
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Platform
from vllm_forge.models.hubs import hugging_face_variables
from vllm_forge.smoke.levels import Scope
from vllm_forge.store.digest import file_sha256

SCRIPTS = Path(__file__).with_name("scripts")
TORCH_ALONE = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
"""Or an installed torch-npu would break `import torch` wherever CANN is not set up."""
SHARES_CORES = {"OMP_WAIT_POLICY": "passive"}
"""Beside other work, a thread that spins takes the core from the one that it waits for."""
MEMORY_MIB = 1024
"""What `prepare` needs with the tiny model."""
_ANY_GLIBC = "manylinux_2_39"
"""The newest that an emulated system has."""


@dataclass(frozen=True)
class CheckEnvironment:
    python: Python
    dependencies: uv.Venv
    emulator: Emulator | None
    wheel_options: tuple[str, ...]
    reference: Path | None = None
    """reference.json; see scripts/make_reference.py. None if nothing will generate."""
    toolchain: Toolchain | None = None
    test_tools: uv.Venv | None = None
    source: Path | None = None
    """vLLM's source, for its tests. Both are None unless those will run."""

    def venv(self, ctx: Context, parent: Path, wheels: Sequence[Path] = ()) -> uv.Venv:
        """A new environment on top of the dependencies: those 6 GB are shared, and never change."""
        venv = uv.create(ctx, self.python, parent / "venv")
        for wheel in wheels:
            failure = Failure(CheckError, f"{wheel.name} does not install.", "Check its tags.")
            uv.install_wheel(ctx, venv.python, wheel, failure, self.wheel_options)
        link = f"import site; site.addsitedir({str(self.dependencies.site_packages)!a})\n"
        link += f"import sys; sys.path.append({str(SCRIPTS)!a})\n"  # for the back ends' scripts
        (venv.site_packages / "dependencies.pth").write_text(link, encoding="ascii")
        if self.emulator:
            self.emulator.take_over(venv)
        return venv


def script(python: Path, path: Path, /, **arguments: object) -> list[str]:
    return [str(python), str(path), json.dumps(arguments, default=str)]


def check_model(ctx: Context) -> None:
    model = ctx.settings.model
    if model is None or (Path(model).expanduser() / "config.json").is_file():
        return
    if Path(model).exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise RequestError(
            f"{model} is not a model folder: it has no config.json.",
            "Give --model such a folder, or a Hugging Face name such as owner/model.",
        )


def model_folder(ctx: Context, shared: CheckEnvironment, model: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    ctx.reporter.note(f"getting {model}")
    env = process.environment(network=True, prefixes=("HF_", "XDG_CACHE_HOME"))
    env |= hugging_face_variables(ctx) | socks.variables(ctx)
    with ctx.store.scratch() as scratch:
        python = shared.venv(ctx, scratch).python
        ctx.run(
            script(python, SCRIPTS / "fetch_model.py", name=model, answer=scratch / "answer"),
            Failure(DownloadError, f"Could not get {model}.", "Check its name and your HF_TOKEN."),
            env=env,
        )
        return Path((scratch / "answer").read_text(encoding="utf-8"))


def _reference(ctx: Context, shared: CheckEnvironment) -> Path:
    name = ctx.settings.model
    model = model_folder(ctx, shared, name) if name else None
    failure = Failure(HostError, "transformers does not run on this host.", "Try --env conda.")
    if model:
        advice = "Name a causal language model in safetensors that needs no remote code."
        failure = Failure(RequestError, f"transformers cannot generate with {name}.", advice)

    def make(out: Path) -> None:
        with ctx.store.scratch() as scratch:
            argv = script(
                shared.venv(ctx, scratch).python,
                SCRIPTS / "make_reference.py",
                out=out,
                model=model,
            )
            env = process.environment() | TORCH_ALONE | SHARES_CORES | {"HF_HUB_OFFLINE": "1"}
            ctx.run(argv, failure, env=env, cwd=out)

    files = sorted(model.iterdir()) if model else []
    state = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    inputs = [shared.dependencies, file_sha256(SCRIPTS / "make_reference.py"), state]
    return ctx.store.entry("references", inputs, make) / "reference.json"


def _try_torch(ctx: Context, shared: CheckEnvironment) -> None:
    def make(_: Path) -> None:
        with ctx.store.scratch() as scratch:
            ctx.run(
                [shared.venv(ctx, scratch).python, "-c", "import torch; torch.ones(2).sum()"],
                Failure(HostError, "torch itself does not run on this host.", "Try --env conda."),
                env=process.environment() | TORCH_ALONE,
                cwd=scratch,
            )

    ctx.store.entry("hosts", [shared, ctx.host.cpu, ctx.host.glibc], make)


def _test_tools(ctx: Context, python: Python, platform: Platform) -> uv.Venv:
    lock = catalog.test_tools_lock().read_text(encoding="utf-8")
    options = ["--python-platform", runtime.uv_platform(platform)]
    return uv.locked_venv(ctx, python, lock, "the tools of vLLM's tests", options)


def prepare(
    ctx: Context,
    platform: Platform,
    scope: Scope,
    python: Python,
    lock: str,
    source: Path | None = None,
    our_compiler: bool = True,
) -> CheckEnvironment | None:
    """None if only the audit will run."""
    if not scope.runs("kernels"):
        return None
    foreign = ctx.host.arch != platform.arch
    shared = CheckEnvironment(
        python=python,
        dependencies=runtime.dependencies(ctx, python, platform, lock),
        emulator=emulator.prepare(ctx, platform, python, cpu)
        if (cpu := scope.emulated_cpu)
        else None,
        wheel_options=("--python-platform", f"{platform.arch}-{_ANY_GLIBC}") if foreign else (),
    )
    _try_torch(ctx, shared)
    plain = shared if foreign else replace(shared, emulator=None)
    return replace(
        shared,
        reference=_reference(ctx, plain) if scope.runs("generate") else None,
        toolchain=toolchain.prepare(ctx, platform)
        if our_compiler and scope.runs("serve")
        else None,
        test_tools=_test_tools(ctx, python, platform) if scope.runs("upstream") else None,
        source=source if scope.runs("upstream") else None,
    )
