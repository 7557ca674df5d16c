"""An environment made from a result. It needs nothing from the cache, which may be trimmed."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_forge.context import Context
from vllm_forge.envs import extras, records, uv
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import HostError
from vllm_forge.installing import packages
from vllm_forge.installing.packages import Packages
from vllm_forge.wheels import manifest
from vllm_forge.wheels.manifest import Manifest

OURS = "vllm-forge"
"""The folder in it for the compiler, any Python of our own, and, last, the result's manifest."""


@dataclass(frozen=True)
class Installation:
    venv: Venv
    record: Manifest

    @property
    def compiler(self) -> Path | None:
        """Our GCC, unless this installation is to use the host's compiler."""
        is_ours = not (known := self.packages) or known.cxx_compiler
        return next(self.venv.root.glob(f"{OURS}/toolchain/bin/*-g++"), None) if is_ours else None

    @property
    def packages(self) -> Packages | None:
        """None if a release without that file installed it."""
        return packages.read(self.venv.root / OURS)

    def _has(self, extra: str) -> bool:
        """By what is there, since the user may have added it with pip."""
        found, record = records.installed(self.venv.site_packages), self.record
        metadata = message_from_bytes(
            (found["vllm"] / "METADATA").read_bytes() if "vllm" in found else b""
        )
        offered = extras.offered(metadata, record.links, record.requires.python, record.arch)
        return extra in offered and all(
            (info := found.get(canonicalize_name(each.name)))
            and (not each.url or records.version_of(info) == uv.version_at(each.url))
            for each in map(Requirement, offered[extra])
        )

    def command_to_add(self, extra: str) -> str | None:
        """None if the extra is installed."""
        if self._has(extra):
            return None
        if (known := self.packages) and not known.result:
            return f"vllm-forge image PATH --extra {','.join([*known.extras, extra])}"
        result = (known and known.result) or "PATH"
        result = result if "://" in result or Path(result).is_dir() else "PATH"
        return shlex.join(
            ["vllm-forge", "install", result, "--extra", extra, "--prefix", str(self.venv.root)]
        )


def find(prefix: Path) -> Installation | None:
    if not (prefix / OURS / manifest.FILE_NAME).is_file():
        return None
    return Installation(Venv(prefix), manifest.read(prefix / OURS))


def check_system(ctx: Context, record: Manifest) -> None:
    """Whether its packages can be installed here."""
    host, needs = ctx.host, record.requires
    if record.arch != host.arch:
        raise HostError(
            f"This result is for {record.arch}, and this host is {host.arch}.",
            "Build the target that `doctor` names.",
        )
    if Version(host.glibc or "0") < Version(needs.lock_glibc):
        raise HostError(
            f"This result's lock needs glibc {needs.lock_glibc}; this host has {host.glibc}.",
            f"Build with --glibc {host.glibc}, if that is {needs.glibc} or later, or use `image`.",
        )
