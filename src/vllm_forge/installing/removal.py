"""Make room in an environment for packages to be installed again. Nothing of the user's is lost."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_version

from vllm_forge.context import Context
from vllm_forge.envs import records, uv
from vllm_forge.errors import RequestError
from vllm_forge.installing.installation import OURS
from vllm_forge.wheels.wheel import Wheel


def _public(version: str) -> str:
    return canonicalize_version(version.partition("+")[0])


def is_same(one: str, other: str) -> bool:
    return canonicalize_version(one) == canonicalize_version(other)


def refuse_links(prefix: Path, paths: Iterable[Path]) -> None:
    for folder in sorted({path.parent for path in paths}):
        if not folder.resolve().is_relative_to(prefix.resolve()):
            raise RequestError(
                f"Installing again would change {folder.resolve()}, which {prefix} links to.",
                f"Remove the link at or above {folder}, or choose another --prefix.",
            )


def refuse_replaced(venv: uv.Venv, wheels: Mapping[str, str]) -> None:
    """`wheels` gives the version of each wheel that we installed."""
    for name, info in records.installed(venv.site_packages).items():
        if name in wheels and not is_same(now := records.version_of(info), wheels[name]):
            raise RequestError(
                f"{venv.root} now holds {name} {now}, and we installed {wheels[name]}.",
                f"Uninstall that {name}, or choose another --prefix.",
            )


def _set_aside(ctx: Context, prefix: Path, altered: Iterable[Path]) -> None:
    """What looks like damage may be the user's edit."""
    if kept := {path for path in altered if path.is_file() and path.stat().st_size}:
        aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=prefix / OURS))
        ctx.reporter.warn(f"the files that had been changed are kept in {aside}")
        for path in kept:
            folder = aside / path.parent.resolve().relative_to(prefix.resolve())
            folder.mkdir(parents=True, exist_ok=True)
            shutil.move(path, folder / path.name)


def take_out(
    ctx: Context,
    prefix: Path,
    infos: Sequence[Path],
    altered: Sequence[Path],
    spared: Collection[Path] = (),
) -> None:
    """The packages with these dist-info folders, of which the files `altered` are kept aside."""
    refuse_links(prefix, [*altered, *(path for info in infos for path in records.files_of(info))])
    _set_aside(ctx, prefix, (path for path in altered if path.parent not in infos))
    for info in infos:
        records.uninstall(info, prefix, spared)


def take_out_damaged(
    ctx: Context, venv: uv.Venv, locked: Mapping[str, str], wheels: Sequence[Wheel]
) -> set[str]:
    """Returns the packages that a finished environment then lacks."""
    ours = {wheel.name: str(wheel.version) for wheel in wheels}
    refuse_replaced(venv, ours)
    wanted, found = {**locked, **ours}, records.installed(venv.site_packages)
    for name in sorted(wanted.keys() & found.keys()):
        now, then = records.version_of(found[name]), wanted[name]
        if _public(now) != _public(then):
            ctx.reporter.warn(f"leaving {name} {now} as it is, although the lock has {then}")
            del wanted[name]
    damaged = records.damaged(venv.site_packages, wanted, [wheel.path for wheel in wheels])
    missing = wanted.keys() - found.keys()
    for name in sorted(missing):
        ctx.reporter.warn(f"repairing {name}: it is missing")
    for name, paths in damaged.items():
        ctx.reporter.warn(f"repairing {name}: {paths[0]} has changed or is missing")
    altered = [path for paths in damaged.values() for path in paths]
    take_out(ctx, venv.root, [found[name] for name in damaged], altered)
    return missing | damaged.keys()
