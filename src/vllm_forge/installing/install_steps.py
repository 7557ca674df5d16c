"""The steps that put a Python, packages and a compiler into an installation's prefix."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.envs import python, records, runtime, toolchain, uv
from vllm_forge.errors import CheckError
from vllm_forge.installing import ownership, users_packages
from vllm_forge.installing.installation import OURS
from vllm_forge.installing.packages import Packages
from vllm_forge.installing.users_packages import Package
from vllm_forge.wheels.wheel import Wheel


def _python(ctx: Context, minor: str) -> python.Python:
    return python.provide(ctx, python.choose(ctx, [minor]), ctx.settings.prefix / OURS / "python")


def create(ctx: Context, minor: str) -> uv.Venv:
    """uv would overwrite the files that people add their own lines to."""
    prefix, interpreter = ctx.settings.prefix, _python(ctx, minor)
    editable = [*prefix.glob(".gitignore"), *prefix.glob("bin/activate*")]
    kept = {path: text for path in editable if path.is_file() and (text := path.read_bytes())}
    try:
        return uv.create(ctx, interpreter, prefix, "--allow-existing")
    finally:
        for path, text in kept.items():
            path.write_bytes(text)


def has_python(venv: uv.Venv, minor: str) -> bool:
    needed = (venv.python, venv.bin / f"python{minor}", venv.root / "pyvenv.cfg")
    whole = all(path.is_file() and path.stat().st_size for path in needed)
    return whole and (venv.root / f"lib/python{minor}/site-packages").is_dir()


def _lock_of(wanted: Packages, names: Collection[str]) -> tuple[str, str, list[str]]:
    """Those pins, their label, and uv's options for them."""
    pins = [pin.text for name, pin in wanted.pins.items() if name in names]
    options = ["--python-platform", runtime.uv_platform(wanted.platform)]
    return "".join(pins), f"vLLM's {len(pins)} dependencies", options


def fill(
    ctx: Context, venv: uv.Venv, wanted: Packages, wheels: Sequence[Wheel], names: Collection[str]
) -> None:
    lock, label, options = _lock_of(wanted, names)
    if lock:
        options += ["--link-mode", "copy"]  # a reflink where the file system has those
        uv.install_intact(ctx, venv.python, venv.site_packages, lock, label, options)
    for wheel in (wheel for wheel in wheels if wheel.name in names):
        failure = Failure(CheckError, f"{wheel.path.name} does not install.", "Run `audit` on it.")
        uv.install_wheel(ctx, venv.python, wheel.path, failure)
    if wanted.cxx_compiler:
        gcc = toolchain.prepare(ctx, wanted.platform, venv.root / OURS / "toolchain")
        # So that a plain `vllm serve` finds them too, once the environment is activated.
        for name, tool in {"g++": gcc.tool("g++"), "openssl": gcc.prefix / "bin/openssl"}.items():
            if not os.path.lexists(venv.bin / name):
                (venv.bin / name).symlink_to(tool)
    else:  # from an earlier installation, where they would hide the host's
        for link in (venv.bin / "g++", venv.bin / "openssl"):
            if link.is_symlink() and link.resolve().is_relative_to((venv.root / OURS).resolve()):
                link.unlink()
    ownership.unshare(venv.root)


def compile_modules(ctx: Context, venv: uv.Venv, names: Collection[str]) -> None:
    """Now, since the user who serves may be unable to write here. Some files never compile."""
    infos = records.installed(site := venv.site_packages)
    modules = (
        p
        for name in names
        if name in infos
        for p in records.files_of(infos[name])
        if p.suffix == ".py"
    )
    if tops := {site / path.relative_to(site).parts[0] for path in modules} - {site / ".."}:
        argv: process.Argv = [venv.python, "-I", "-m", "compileall", "-qq", "-j0", *sorted(tops)]
        process.run(argv, process.Log(Path(os.devnull)), env=process.environment())


def any_python(ctx: Context, minor: str) -> python.Python:
    """For uv to resolve or download with. The prefix is not changed."""
    if has_python(venv := uv.Venv(ctx.settings.prefix), minor):
        return python.Python(venv.python, f"{minor}.0")
    return python.provide(ctx, python.choose(ctx, [minor]))


def download(ctx: Context, wanted: Packages, names: Collection[str]) -> dict[str, Package]:
    """Into uv's cache, so that a network fault leaves the working installation as it is."""
    lock, label, options = _lock_of(wanted, names)
    if not lock:
        return {}
    with ctx.store.scratch() as scratch:
        interpreter = any_python(ctx, wanted.python).executable
        uv.install_lock(ctx, interpreter, lock, label, options=[*options, "--target", scratch])
        return users_packages.read(records.installed(scratch))


def warn_of_replaced(ctx: Context, wanted: Packages, theirs: Mapping[str, Path]) -> None:
    for name, pin in wanted.pins.items():
        if name in theirs and (held := records.version_of(theirs[name])) != pin.version:
            ctx.reporter.warn(
                f"leaving {name} {held} as it is, although the lock has {pin.version}"
            )
