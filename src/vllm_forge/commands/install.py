"""`install`: an environment from a result, made anew, finished, upgraded or repaired."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from packaging.utils import parse_wheel_filename

from vllm_forge import backends
from vllm_forge.bundles import contents
from vllm_forge.context import Context
from vllm_forge.envs import python, records, uv
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.installing import (
    install_steps,
    installation,
    ownership,
    packages,
    removal,
    rust_frontend,
    users_packages,
)
from vllm_forge.installing.installation import OURS, Installation
from vllm_forge.installing.package_change import PackageChange
from vllm_forge.installing.packages import Packages
from vllm_forge.matrix.options import user_path
from vllm_forge.publishing import fetch
from vllm_forge.redaction import public_address
from vllm_forge.store import files
from vllm_forge.wheels import checks, manifest
from vllm_forge.wheels.artifact import Artifact, open_result
from vllm_forge.wheels.manifest import Manifest

_UNFINISHED = f"{OURS}/unfinished"
"""It names the packages that the attempts so far may have installed."""


def _finished(prefix: Path) -> Installation | None:
    """Raises unless `prefix` is empty, or holds an installation or an unfinished attempt."""
    if found := installation.find(prefix):
        return found
    held = [path for path in prefix.glob("*") if path.name != OURS or not path.is_dir()]
    held += prefix.glob(f"{OURS}/*")
    if prefix.is_file() or (held and not (prefix / _UNFINISHED).is_file()):
        raise RequestError(f"{prefix} exists and is not empty.", "Choose another --prefix.")
    return None


def _check_loads(ctx: Context, venv: uv.Venv, record: Manifest) -> None:
    if not ctx.settings.other_host:
        backends.for_result(record).check_installed(ctx, venv)


def _installed_by_us(before: Installation | None) -> dict[str, str]:
    """The versions of its wheels."""
    names = (parse_wheel_filename(wheel.file) for wheel in (before.record.wheels if before else ()))
    return {name: str(version) for name, version, *_ in names}


def _change(
    ctx: Context, wanted: Packages, artifact: Artifact | None, before: Installation | None
) -> None:
    """Without `artifact`, the dependencies go in, and the installation stays unfinished."""
    prefix, wheels = ctx.settings.prefix, artifact.wheels if artifact else []
    record, venv = artifact and artifact.record, uv.Venv(prefix)
    locked = {name: pin.version for name, pin in wanted.pins.items()}
    versions = locked | {wheel.name: str(wheel.version) for wheel in wheels}
    ours = {f"{name}=={version}" for name, version in _installed_by_us(before).items()}
    if earlier := packages.read(prefix / OURS):
        ours.update(f"{name}=={pin.version}" for name, pin in earlier.pins.items())
    elif before:
        ours.update(users_packages.before_vllm(venv.site_packages, locked))
    if (unfinished := prefix / _UNFINISHED).exists() and not before:
        ours.update(unfinished.read_text(encoding="utf-8", errors="replace").splitlines())
    same = [w.name for w in wheels if before and manifest.File.of(w.path) in before.record.wheels]
    change = PackageChange(ctx, wanted.python, locked, wheels, ours, bool(before), same)
    staying = change.staying()
    for name, pin in earlier.pins.items() if earlier else ():  # a private wheel, built again
        new = wanted.pins.get(name, pin)
        if name not in change.theirs and new.hashes and set(new.hashes).isdisjoint(pin.hashes):
            staying.discard(name)
    coming = versions.keys() - staying
    if before:  # whatever can fail without touching it comes first
        removal.refuse_replaced(venv, _installed_by_us(before))
        infos = (info for site in change.leaving(staying).values() for info in site.values())
        removal.refuse_links(prefix, (path for info in infos for path in records.files_of(info)))
    if before or change.theirs:
        change.refuse_conflicts(staying, install_steps.download(ctx, wanted, coming), wanted.extras)
        install_steps.warn_of_replaced(ctx, wanted, change.theirs)

    ours.update(f"{name}=={version}" for name, version in versions.items())
    files.write(unfinished, "\n".join(sorted(ours)))
    (prefix / OURS / manifest.FILE_NAME).unlink(missing_ok=True)
    files.write(prefix / OURS / packages.FILE_NAME, wanted.model_dump_json(indent=2))
    change.take_out(staying)
    if not (before and install_steps.has_python(venv, wanted.python)):
        venv = install_steps.create(ctx, wanted.python)
    install_steps.fill(ctx, venv, wanted, wheels, coming)
    change.restore_dates()
    install_steps.compile_modules(ctx, venv, coming if before else versions)
    if record:
        _check_loads(ctx, venv, record)
        files.write(prefix / OURS / manifest.FILE_NAME, record.model_dump_json(indent=2))
        unfinished.unlink()


def _verify(ctx: Context, wanted: Packages, artifact: Artifact, record: Manifest) -> None:
    """Install again whatever is damaged."""
    prefix, minor = ctx.settings.prefix, wanted.python
    venv, own = uv.Venv(prefix), prefix / OURS / "python"
    if venv.python.resolve().is_relative_to(own.resolve()):
        python.provide(ctx, python.Choice("conda", minor, None), own)
    if not install_steps.has_python(venv, minor):
        ctx.reporter.warn(f"repairing {prefix}: its Python is missing or damaged")
        install_steps.create(ctx, minor)
    locked = {name: pin.version for name, pin in wanted.pins.items()}
    lacking = removal.take_out_damaged(ctx, venv, locked, artifact.wheels)
    if rust_frontend.PACKAGE in lacking:
        rust_frontend.wheel(ctx, record.vllm, record.arch)
    install_steps.fill(ctx, venv, wanted, artifact.wheels, lacking)
    if lacking:
        install_steps.compile_modules(ctx, venv, lacking)
        _check_loads(ctx, venv, record)
    if wanted != packages.read(prefix / OURS) and os.access(prefix / OURS, os.W_OK):
        files.write(prefix / OURS / packages.FILE_NAME, wanted.model_dump_json(indent=2))


def _check_host(ctx: Context, record: Manifest) -> None:
    installation.check_system(ctx, record)
    if not ctx.settings.other_host:
        backends.for_result(record).check_hardware(ctx, record)
        backends.for_result(record).host_compiler(record)
    if ctx.settings.python not in (None, record.requires.python):
        raise invalid_choice(
            "Python for this result", ctx.settings.python, [record.requires.python]
        )
    for check in checks.failed(record.checks):
        ctx.reporter.warn(f"this result failed {check.name} on {check.cpu}")


def _from_result(ctx: Context, artifact: Artifact, record: Manifest, place: str) -> None:
    prefix = ctx.settings.prefix
    before, earlier = _finished(prefix), packages.read(prefix / OURS)
    is_same = before and (before.record.wheels, before.record.lock) == (record.wheels, record.lock)
    if before and not (is_same or ctx.settings.upgrade):
        raise RequestError(
            f"{prefix} already holds another build, {before.record.version}.",
            "Add --upgrade to replace that, or choose another --prefix.",
        )
    wanted = packages.of(
        ctx,
        artifact,
        backends.for_result(record).installs_compiler,
        lambda: install_steps.any_python(ctx, record.requires.python),
        earlier,
    )
    if not earlier or earlier.result:
        wanted = wanted.model_copy(update={"result": place})
    is_whole = is_same and wanted.extras_lock == (earlier.extras_lock if earlier else "")
    with ctx.stage("verify" if is_whole else "upgrade" if before else "install") as stage:
        if is_whole:
            _verify(ctx, wanted, artifact, record)
        else:
            if not before:
                python.choose(ctx, [wanted.python])  # if there is none, nothing is written
            _change(ctx, wanted, artifact, before)
        stage.summary = f"vLLM {record.version}"


def _dependencies(ctx: Context, wanted: Packages) -> dict[str, Any]:
    """The first half of an image's installation, for a layer that outlives the wheel."""
    prefix = ctx.settings.prefix
    with ctx.store.locked(ctx.store.place("results", prefix.resolve())), ctx.stage("install"):
        if _finished(prefix):
            raise RequestError(f"{prefix} already holds a build.", "Name a result folder.")
        _change(ctx, wanted, None, None)
    nothing = dict.fromkeys(("target", "version", "compiler"))
    return nothing | {
        "prefix": str(prefix),
        "python": str(uv.Venv(prefix).python),
        "extras": list(wanted.extras),
    }


def install(ctx: Context, path: str) -> dict[str, Any]:
    prefix = ctx.settings.prefix
    if re.search(r"[\s:]", str(prefix)):
        raise RequestError(
            f"{prefix} has a space or a colon, at which LD_PRELOAD would split it.",
            "Choose another --prefix.",
        )
    if not Path(path, manifest.FILE_NAME).exists() and (alone := packages.read(Path(path))):
        ctx.store.offer(Path(path).absolute().glob("*.whl"))
        return _dependencies(ctx, alone)
    artifact, record = open_result(fetch.result(ctx, path))
    place = public_address(path) if "://" in path else str(user_path(path))
    _check_host(ctx, record)
    ctx = ctx.with_settings(extra=contents.use(ctx).settings.extra)
    with ctx.store.locked(ctx.store.place("results", prefix.resolve())):
        _from_result(ctx, artifact, record, place)
    done = installation.find(prefix)
    assert done is not None
    ownership.warn_of_hidden_python(ctx, done.venv)
    compiler = done.compiler
    if not (compiler or ctx.settings.other_host):
        compiler = backends.for_result(record).host_compiler(record)
    return {
        "prefix": str(prefix),
        "target": record.target,
        "version": record.version,
        "python": str(done.venv.python),
        "compiler": compiler and str(compiler),
        "extras": list(done.packages.extras) if done.packages else [],
    }
