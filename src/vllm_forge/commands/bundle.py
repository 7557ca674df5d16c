"""`bundle`: one archive with all that a build needs on a machine without a network."""

from __future__ import annotations

import os
import tarfile
import tempfile
import zlib
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

from vllm_forge import backends, data
from vllm_forge.bundles import contents, toolkit, wheels
from vllm_forge.bundles.inputs import Inputs
from vllm_forge.bundles.shipment import Shipment
from vllm_forge.context import Context, Failure
from vllm_forge.envs import conda, extras, own_packages, python, uv
from vllm_forge.errors import HostError, RequestError
from vllm_forge.host.resources import nearest_existing
from vllm_forge.installing import rust_frontend
from vllm_forge.matrix import catalog
from vllm_forge.settings import REPEATABLE, refuse_other_backends
from vllm_forge.sources import deps
from vllm_forge.store.digest import file_sha256
from vllm_forge.store.download import name_for_bundle

_TOP = "vllm-forge-bundle"
_LAUNCHER = "vllm-forge"


def _refuse_to_replace(path: Path) -> None:
    """Anything but an earlier bundle, or an empty file such as mktemp makes."""
    if not os.path.lexists(path) or (path.is_file() and not path.stat().st_size):
        return
    if path.is_file():
        with suppress(tarfile.TarError, OSError, EOFError, zlib.error), tarfile.open(path) as tar:
            if (first := tar.next()) and first.name == _TOP:
                return
    raise RequestError(f"{path} exists and is not a bundle.", "Move it, or choose another --out.")


def _destination(ctx: Context) -> Path:
    path = ctx.settings.out
    if "out" not in ctx.settings.model_fields_set or path.is_dir():
        raise RequestError("A bundle needs a file of its own.", "Pass --out NAME.tar.")
    if path.suffix in (".zip", ".xz", ".bz2", ".zst"):
        raise RequestError("A bundle is a tar archive, or a .tar.gz.", "Pass --out NAME.tar.")
    parent = nearest_existing(path.parent)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise RequestError(f"Cannot write in {parent}.", "Choose another --out.")
    _refuse_to_replace(path)
    return path


def _files(ctx: Context, wanted: Shipment, scratch: Path) -> dict[str, tuple[Path, str]]:
    minor, platform = wanted.python.minor, wanted.platform
    tools = catalog.build_tools_lock().read_text(encoding="utf-8")
    found = [
        *wanted.archives,
        *(path for lock in wanted.conda for path in conda.download_all(ctx, lock, "packages")),
        *wheels.fetch(ctx, tools, minor, wanted.arch, conda.OLDEST_HOST_GLIBC),
    ]
    for lock in (wanted.lock, *wanted.further_locks):
        found += wheels.fetch(ctx, lock, minor, platform.arch, platform.lock_glibc)
    for dep in wanted.deps:
        found.append(scratch / dep.bundle_name)
        with tarfile.open(found[-1], "w") as tar:
            tar.add(deps.fetch(ctx, dep).path, dep.name)
    return name_for_bundle(found)


def _install_toolkit(ctx: Context, wanted: Shipment, folder: Path, scratch: Path) -> Path:
    """Return the Python that runs it. Its libraries keep the versions that run now."""
    minor = catalog.defaults().default_python
    own = python.provide(ctx, python.Choice("conda", minor, None))
    platform = f"{wanted.arch}-manylinux_{conda.OLDEST_HOST_GLIBC.replace('.', '_')}"
    running = "".join(f"{each.name}=={each.version}\n" for each in distributions())
    lock = uv.resolve(ctx, toolkit.requirements(), own, platform, running)
    options = ["--target", str(folder), "--python-platform", platform, "--compile-bytecode"]
    uv.install_lock(ctx, own.executable, lock, "the toolkit", options=options)
    failure = Failure(HostError, "Could not add the toolkit.", "Check the cache's disk.")
    uv.install_wheel(ctx, own.executable, toolkit.wheel(scratch), failure, options)
    return python.for_arch(ctx, own, wanted.arch)


def _options(ctx: Context, wanted: Shipment, inputs: Inputs) -> dict[str, Any]:
    names = contents.OPTIONS - set(REPEATABLE) - {"source"}
    given = ctx.settings.model_dump(include=names, exclude_defaults=True)
    files = {name: row if name in REPEATABLE else row[0] for name, row in inputs.options.items()}
    given |= {"extra": list(ctx.settings.extras)} if ctx.settings.extras else {}
    return given | dict(wanted.fixed_options) | {"python": wanted.python.minor} | files


def _create(path: Path) -> tarfile.TarFile:
    """Nearly all of it is compressed already."""
    if path.suffix in (".gz", ".tgz"):
        return tarfile.open(path, "w:gz", compresslevel=1)
    return tarfile.open(path, "w")


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = member.mode & 0o755 | (0o755 if member.mode & 0o100 else 0o644)
    return member


def bundle(ctx: Context) -> dict[str, Any]:
    path = _destination(ctx)
    ctx.store.need_network("all that a new bundle needs")
    backend = backends.for_target(ctx.settings.target)
    refuse_other_backends(ctx.settings, backend.name, ctx.settings.target or "", "bundle")
    with ctx.store.scratch() as scratch:
        top = scratch / _TOP
        top.mkdir()
        inputs = Inputs(top, contents.HERE)
        with ctx.stage("lock") as stage:
            wanted = backend.shipment(ctx, inputs)
            inputs.add_packages(own_packages.read(ctx))
            if rust_frontend.NAME in ctx.settings.extras:
                theirs = rust_frontend.published(
                    ctx, str(wanted.fixed_options["vllm"]), wanted.platform.arch
                )
                wanted = replace(wanted, archives=[*wanted.archives, theirs])
            if chosen := extras.choose(
                set(ctx.settings.extras) - {rust_frontend.NAME}, wanted.extras
            ):
                more = extras.lock(
                    ctx, chosen, wanted.lock, wanted.python, wanted.platform, own=wanted.own
                )
                wanted = replace(wanted, further_locks=[*wanted.further_locks, more])
            not_included = (*wanted.not_included, "models; the checks make their own")
            stage.summary = f"{len(uv.pins(wanted.lock))} dependencies"
        with ctx.stage("fetch") as stage:
            files = _files(ctx, wanted, scratch)
            interpreter = _install_toolkit(ctx, wanted, top / "toolkit", scratch)
            stage.summary = f"{len(files)} files"
        path.parent.mkdir(parents=True, exist_ok=True)
        with ctx.stage("pack"), tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as near:
            record = contents.Contents(
                forge_version=version("vllm-forge"),
                arch=wanted.arch,
                options=_options(ctx, wanted, inputs),
                files={name: sha256 for name, (_, sha256) in files.items()},
                lock=wanted.lock,
                not_included=not_included,
            )
            (top / contents.FILE_NAME).write_text(record.model_dump_json(indent=2), "utf-8")
            (top / _LAUNCHER).write_bytes((data.RECIPES / "launcher.sh").read_bytes())
            (top / _LAUNCHER).chmod(0o755)
            draft = Path(near, path.name)
            with _create(draft) as tar:
                tar.add(top, _TOP, filter=_anonymous)
                tar.add(interpreter, f"{_TOP}/python", filter=_anonymous)
                for name, (file, _) in files.items():
                    tar.add(file, f"{_TOP}/{contents.FILES}/{name}", filter=_anonymous)
            _refuse_to_replace(path)
            draft.replace(path)
    return {
        "path": str(path),
        "size": path.stat().st_size,
        "sha256": file_sha256(path),
        "arch": wanted.arch,
        "launcher": f"{_TOP}/{_LAUNCHER}",
        "not_included": not_included,
    }
