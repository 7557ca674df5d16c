"""Virtual environments and hashed locks, through uv."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
import tomli_w
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from vllm_forge import indexes, process
from vllm_forge.context import Context, Failure
from vllm_forge.envs.python import Python
from vllm_forge.errors import DownloadError, HostError
from vllm_forge.store.download import NETWORK_ADVICE, TIMEOUT

TORCH_FAMILY = ("torch", "torchaudio", "torchcodec", "torchvision")
"""These are compiled against one another, so they come from one index."""

_PIN = re.compile(r"^([A-Za-z0-9][\w.-]*)==([^\s;\\]+).*(?:\n[ \t]+--hash=.*)*", re.MULTILINE)


@dataclass(frozen=True)
class Pin:
    version: str
    text: str


def pins(lock: str) -> dict[str, Pin]:
    """The entries of a hashed requirements file, by package name."""
    return {canonicalize_name(m[1]): Pin(m[2], m[0] + "\n") for m in _PIN.finditer(lock)}


@dataclass(frozen=True)
class Venv:
    root: Path

    @property
    def bin(self) -> Path:
        return self.root / "bin"

    @property
    def python(self) -> Path:
        return self.bin / "python"

    @property
    def site_packages(self) -> Path:
        return next(self.root.glob("lib/python3*/site-packages"))


def torch_index(ctx: Context) -> str | None:
    """The index of torch's CPU builds, or None to take torch from the main index."""
    if ctx.settings.torch_index != "auto":
        return None if ctx.settings.torch_index == "none" else ctx.settings.torch_index
    if "torch_index" not in ctx.choices:
        try:
            requests.head(f"{indexes.TORCH_CPU_INDEX}/torch/", timeout=5).raise_for_status()
            ctx.chose("torch_index", indexes.TORCH_CPU_INDEX, "it has the CPU builds")
        except requests.RequestException:
            why = "PyTorch's index does not answer; the main index's build brings 3 GB of CUDA"
            ctx.chose("torch_index", "none", why)
    return None if ctx.choices["torch_index"] == "none" else ctx.choices["torch_index"]


def _uv(ctx: Context, args: process.Argv, failure: Failure, **variables: str) -> None:
    """Addresses travel in variables, where no process list shows their passwords."""
    kept = ("UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_CONCURRENT_", "SSL_CLIENT_CERT")
    env = process.environment(network=True, prefixes=kept) | {
        "UV_CACHE_DIR": str(ctx.store.root / "uv"),
        "UV_DEFAULT_INDEX": indexes.main_index(ctx.settings),
        "UV_HTTP_TIMEOUT": str(TIMEOUT[1]),
        "UV_NO_CONFIG": "1",
        "UV_PYTHON_DOWNLOADS": "never",
    }
    ctx.run([find_uv_bin(), *args], failure, env=env | variables, cwd=ctx.store.root)


def create(ctx: Context, python: Python, root: Path) -> Venv:
    failure = Failure(HostError, f"{python.executable} cannot make a venv.", "Try --env conda.")
    _uv(ctx, ["venv", "--python", python.executable, root], failure)
    return Venv(root)


def install_lock(
    ctx: Context, python: Path, lock: str, label: str, *, options: process.Argv = ()
) -> None:
    """Install exactly the wheels of `lock`, each checked against its hash."""
    variables, advice = {}, NETWORK_ADVICE
    from_torch_index = any("+" in pin.version for pin in pins(lock).values())
    if from_torch_index:
        advice += " This lock needs VLLM_FORGE_TORCH_INDEX to offer torch's CPU builds."
    if from_torch_index and (extra := torch_index(ctx)):
        # The main index is asked first. Hashes make "unsafe" safe: no index can swap a file.
        variables = {
            "UV_INDEX": indexes.main_index(ctx.settings),
            "UV_DEFAULT_INDEX": extra,
            "UV_INDEX_STRATEGY": "unsafe-first-match",
        }
    ctx.reporter.note(f"installing {label}")
    with ctx.store.scratch() as scratch:
        (scratch / "lock.txt").write_text(lock, encoding="utf-8")
        args: process.Argv = [
            *("pip", "install", "--python", python, "--require-hashes", "--no-deps"),
            *("--only-binary", ":all:", *options, "-r", scratch / "lock.txt"),
        ]
        failure = Failure(DownloadError, f"Could not install {label}.", advice)
        _uv(ctx, args, failure, **variables)


def install_wheel(
    ctx: Context, venv: Venv, wheel: Path, failure: Failure, options: process.Argv = ()
) -> None:
    options = ("--no-deps", "--no-index", "--no-cache", "--link-mode", "copy", *options)
    _uv(ctx, ["pip", "install", "--python", venv.python, *options, wheel], failure)


def locked_venv(
    ctx: Context, python: Python, lock: str, label: str, options: process.Argv = ()
) -> Venv:
    def make(folder: Path) -> None:
        install_lock(ctx, create(ctx, python, folder).python, lock, label, options=options)

    return Venv(ctx.store.entry("venvs", [python, lock, *options], make))


def resolve(
    ctx: Context, requirements: Iterable[str], python: Python, platform: str, preferred: str = ""
) -> str:
    """A lock with hashes and no addresses. The pins of `preferred` stay wherever they fit."""
    dependencies = sorted(requirements)
    project: dict[str, object] = {
        "project": {"name": "lock", "version": "0", "dependencies": dependencies}
    }
    variables = {}
    names = {canonicalize_name(Requirement(text).name) for text in dependencies}
    if (family := names.intersection(TORCH_FAMILY)) and (extra := torch_index(ctx)):
        parts = urlsplit(extra)
        if parts.username:
            variables["UV_INDEX_TORCH_USERNAME"] = unquote(parts.username)
            variables["UV_INDEX_TORCH_PASSWORD"] = unquote(parts.password or "")
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        project["tool"] = {
            "uv": {
                "index": [{"name": "torch", "url": bare, "explicit": True}],
                "sources": {name: {"index": "torch"} for name in family},
            }
        }
        preferred = "".join(pin.text for name, pin in pins(preferred).items() if name not in family)
    with ctx.store.scratch() as scratch:
        (scratch / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
        lock = scratch / "lock.txt"
        lock.write_text(preferred, encoding="utf-8")
        args: process.Argv = [
            *("pip", "compile", scratch / "pyproject.toml", "--output-file", lock, "--quiet"),
            *("--generate-hashes", "--no-header", "--no-annotate", "--only-binary", ":all:"),
            *("--python", python.executable, "--python-platform", platform),
        ]
        failure = Failure(DownloadError, "Could not resolve the dependencies.", NETWORK_ADVICE)
        _uv(ctx, args, failure, **variables)
        return lock.read_text(encoding="utf-8")
