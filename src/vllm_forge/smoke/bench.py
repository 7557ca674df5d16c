"""All that a smoke test needs apart from the wheel, made before the compile."""

from __future__ import annotations

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.envs import toolchain, uv
from vllm_forge.envs.python import Python
from vllm_forge.envs.toolchain import Toolchain
from vllm_forge.errors import DownloadError, HostError, RequestError, invalid_choice
from vllm_forge.matrix.schema import Target
from vllm_forge.smoke.levels import Scope
from vllm_forge.store.digest import file_sha256

SCRIPTS = Path(__file__).with_name("scripts")


@dataclass(frozen=True)
class Bench:
    python: Python
    dependencies: uv.Venv
    emulator: tuple[str, ...]
    reference: Path | None
    """reference.json; see scripts/make_reference.py. None if nothing will generate."""
    toolchain: Toolchain | None


def script(python: Path, name: str, /, **arguments: object) -> list[str]:
    return [str(python), str(SCRIPTS / f"{name}.py"), json.dumps(arguments, default=str)]


def check_options(ctx: Context, target: Target) -> None:
    """Refuse a wrong --emulate or --model before any work."""
    _emulator(ctx, target)
    model = ctx.settings.model
    if model is None or (Path(model).expanduser() / "config.json").is_file():
        return
    if Path(model).exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise RequestError(
            f"{model} is not a model folder: it has no config.json.",
            "Give --model such a folder, or a Hugging Face name such as owner/model.",
        )


def _emulator(ctx: Context, target: Target) -> tuple[str, ...]:
    """The words that go before a command to run it as the CPU that --emulate names."""
    model = ctx.settings.emulate
    if model is None:
        return ()
    qemu = shutil.which(f"qemu-{target.arch}", path=process.search_path())
    if qemu is None:
        raise HostError(f"--emulate needs qemu-{target.arch} on PATH.", "Install qemu-user.")
    listing = subprocess.run([qemu, "-cpu", "help"], capture_output=True, text=True, check=False)
    models = listing.stdout.partition("Recognized")[0].splitlines()  # CPU flags follow that word
    rows = (line.removeprefix("x86").split() for line in models if line.startswith(("x86", " ")))
    known = [words[0] for words in rows if words]
    if model.partition(",")[0] not in known:
        raise invalid_choice("CPU model", model, (name for name in known if "-v" not in name))
    return qemu, "-cpu", model


def _model_folder(ctx: Context, dependencies: uv.Venv, model: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    ctx.reporter.note(f"getting {model}")
    with ctx.store.scratch() as scratch:
        ctx.run(
            script(dependencies.python, "fetch_model", name=model, answer=scratch / "answer"),
            Failure(DownloadError, f"Could not get {model}.", "Check its name and your HF_TOKEN."),
            env=process.environment(network=True, prefixes=("HF_", "XDG_CACHE_HOME")),
        )
        return Path((scratch / "answer").read_text(encoding="utf-8"))


def _reference(ctx: Context, dependencies: uv.Venv) -> Path:
    name = ctx.settings.model
    model = _model_folder(ctx, dependencies, name) if name else None
    failure = Failure(HostError, "transformers does not run on this host.", "Try --env conda.")
    if model:
        advice = "Name a causal language model in safetensors that needs no remote code."
        failure = Failure(RequestError, f"transformers cannot generate with {name}.", advice)

    def make(out: Path) -> None:
        argv = script(dependencies.python, "make_reference", out=out, model=model)
        ctx.run(argv, failure, env=process.environment() | {"HF_HUB_OFFLINE": "1"}, cwd=out)

    files = sorted(model.iterdir()) if model else []
    state = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    inputs = [dependencies, file_sha256(SCRIPTS / "make_reference.py"), state]
    return ctx.store.entry("references", inputs, make) / "reference.json"


def prepare(ctx: Context, target: Target, scope: Scope, python: Python, lock: str) -> Bench | None:
    """None if only the audit will run."""
    if not scope.runs("kernels"):
        return None
    qemu = _emulator(ctx, target)
    label = f"vLLM's {len(uv.pins(lock))} dependencies"
    dependencies = uv.locked_venv(ctx, python, lock, label)

    def try_torch(_: Path) -> None:
        ctx.run(
            [*qemu, dependencies.python, "-c", "import torch; torch.ones(2).sum()"],
            Failure(HostError, "torch itself does not run on this host.", "Try --env conda."),
            env=process.environment(),
            cwd=dependencies.root,
        )

    ctx.store.entry("hosts", [dependencies, ctx.host.cpu, ctx.host.glibc, qemu], try_torch)
    return Bench(
        python=python,
        dependencies=dependencies,
        emulator=qemu,
        reference=_reference(ctx, dependencies) if scope.runs("generate") else None,
        toolchain=toolchain.prepare(ctx, target) if scope.runs("serve") else None,
    )
