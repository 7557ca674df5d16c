"""Find or install the Python that builds and tests a wheel."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.envs import conda
from vllm_forge.errors import HostError
from vllm_forge.matrix import catalog
from vllm_forge.settings import Provider

# vLLM and torch import these, and a Python compiled without their libraries lacks them.
_PROBE = """
import bz2, ctypes, json, lzma, os, platform, sqlite3, ssl, sys, sysconfig, zlib
assert platform.python_implementation() == "CPython"
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
assert os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
print(json.dumps([os.path.realpath(sys._base_executable), platform.python_version()]))
"""
_NEEDS = "its headers and the bz2, ctypes, lzma, sqlite3 and ssl modules"


@dataclass(frozen=True)
class Python:
    executable: Path
    version: str

    @property
    def minor(self) -> str:
        return self.version.rpartition(".")[0]


@dataclass(frozen=True)
class Choice:
    provider: Provider
    minor: str
    found: Python | None
    """None if it has yet to be installed."""


def _probe(executable: Path, minor: str) -> Python | None:
    try:
        answer = subprocess.run(
            [executable, "-I", "-c", _PROBE],
            env=process.environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=30,
        )
        base, version = json.loads(answer.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return Python(Path(base), version) if version.startswith(f"{minor}.") else None


def _pyenv_root() -> Path:
    return Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").resolve()


def _pyenv_command() -> str | None:
    return shutil.which("pyenv", path=process.search_path([_pyenv_root() / "bin"]))


def _from_pyenv(minor: str) -> Iterator[Python]:
    folders = (_pyenv_root() / "versions").glob(f"{minor}.*")
    releases = [folder for folder in folders if re.fullmatch(r"\d+\.\d+\.\d+", folder.name)]
    for folder in sorted(releases, key=lambda folder: -int(folder.suffix[1:])):
        if python := _probe(folder / "bin/python", minor):
            yield python


def _from_system(minor: str) -> Iterator[Python]:
    root = _pyenv_root()
    for folder in dict.fromkeys(process.search_path().split(os.pathsep)):
        candidate = Path(folder, f"python{minor}")
        if candidate.resolve().is_relative_to(root):
            continue
        python = _probe(candidate, minor)
        if python and not python.executable.is_relative_to(root):
            yield python


def installed(minors: Sequence[str]) -> Iterator[tuple[Provider, Python]]:
    """The usable ones that are there already."""
    for minor in minors:
        if found := next(_from_pyenv(minor), None):
            yield "pyenv", found
        if found := next(_from_system(minor), None):
            yield "system", found


def default(supported: Sequence[str]) -> str:
    usual = catalog.defaults().default_python
    return usual if usual in supported else supported[-1]


def choose(ctx: Context, supported: Sequence[str]) -> Choice:
    """Settle `--env` and `--python` without installing anything."""
    provider, asked = ctx.settings.env, ctx.settings.python
    minor = asked or default(supported)
    if provider == "conda":
        return Choice("conda", minor, None)
    if provider == "pyenv":
        found = next(_from_pyenv(minor), None)
        if not found and not _pyenv_command():
            raise HostError("pyenv is not installed.", "Install it, or use --env conda.")
        return Choice("pyenv", minor, found)
    if provider == "system":
        wanted = [minor] if asked else list(dict.fromkeys([minor, *reversed(supported)]))
        for candidate in wanted:
            if found := next(_from_system(candidate), None):
                if candidate != minor:
                    ctx.chose("python", candidate, f"the system has no usable {minor}")
                return Choice("system", candidate, found)
        raise HostError(
            f"PATH has no Python {' or '.join(wanted)} with {_NEEDS}.",
            "Install one with its development package (python3-dev), or use --env conda.",
        )
    # conda comes last: its Python brings a new libstdc++, so the checks prove less about this host.
    if found := next(_from_pyenv(minor), None):
        ctx.chose("env", "pyenv", f"it has Python {found.version}")
        return Choice("pyenv", minor, found)
    if found := next(_from_system(minor), None):
        ctx.chose("env", "system", f"it has Python {found.version}")
        return Choice("system", minor, found)
    ctx.chose("env", "conda", f"neither pyenv nor the system has a usable Python {minor}")
    return Choice("conda", minor, None)


def provide(ctx: Context, choice: Choice, outside: Path | None = None) -> Python:
    """`outside` is where conda's goes in place of the cache."""
    if choice.found:
        return choice.found
    if choice.provider == "conda":
        lock = catalog.python_lock(choice.minor, ctx.host.arch)
        prefix = conda.prefix(ctx, lock, f"Python {choice.minor}", outside=outside)
        python = _probe(prefix / "bin/python", choice.minor)
        advice = f"Delete {prefix} and run again."
    else:
        advice = "Install the libraries that pyenv's documentation lists, or use --env conda."
        _pyenv_install(ctx, choice.minor, advice)
        python = next(_from_pyenv(choice.minor), None)
    if python is None:
        raise HostError(f"{choice.provider}'s Python {choice.minor} must have {_NEEDS}.", advice)
    return python


def for_arch(ctx: Context, python: Python, arch: str) -> Path:
    """The prefix of a Python like `python` for another architecture, for headers and emulation."""
    lock = catalog.python_lock(python.minor, arch)
    return conda.prefix(ctx, lock, f"Python {python.minor} for {arch}")


def _pyenv_install(ctx: Context, minor: str, advice: str) -> None:
    ctx.store.need_network(f"pyenv's Python {minor}")
    ctx.reporter.note(f"installing Python {minor} with pyenv, which compiles it")
    mirror = {}
    if url := ctx.settings.python_mirror:
        # The second only says that files go by name there; pyenv still checks their hashes.
        mirror = {"PYTHON_BUILD_MIRROR_URL": url, "PYTHON_BUILD_MIRROR_URL_SKIP_CHECKSUM": "1"}
    # pyenv compiles with the host's compiler, under the user's own settings for it.
    theirs = ("PYENV_", "PYTHON_BUILD_", "PYTHON_CONFIGURE_OPTS", "PYTHON_CFLAGS", "MAKE_OPTS")
    with ctx.store.locked(ctx.store.root / "pyenv"):
        ctx.run(
            [_pyenv_command() or "pyenv", "install", "--skip-existing", minor],
            Failure(HostError, f"pyenv could not install Python {minor}.", advice),
            env=process.environment(network=True, prefixes=theirs) | mirror,
        )
