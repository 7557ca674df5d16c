"""Add a package's own files to the wheel of its compiled parts.

They come last because auditwheel unpacks a wheel twice and packs it again, and with vLLM's
thousands of files that takes longer than compiling an edited kernel.
"""

from __future__ import annotations

import stat
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path

from wheel.wheelfile import WheelFile

from vllm_forge.wheels.repair import EPOCH


def _member(name: str, mode: int) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name, time.gmtime(int(EPOCH))[:6])
    info.external_attr = (stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644)) << 16
    info.compress_type = zipfile.ZIP_DEFLATED
    return info


class _Reproducible(WheelFile):
    """WheelFile would give RECORD the present time."""

    def writestr(  # type: ignore[override]
        self, member: str | zipfile.ZipInfo, data: str | bytes, compress_type: int | None = None
    ) -> None:
        super().writestr(_member(member, 0) if isinstance(member, str) else member, data)


def placed(name: str, wheel: Path) -> str:
    """A wheel's `.data` folder starts with the wheel's name and version."""
    return "-".join(wheel.name.split("-")[:2]) + name if name.startswith(".data/") else name


def assemble(
    compiled: Path, shipped: Mapping[str, Path], added: Mapping[str, str | bytes], out: Path
) -> None:
    """Both hold files by their names in the wheel. `added` wins over all others."""
    files = {placed(name, compiled): path for name, path in shipped.items()}
    with zipfile.ZipFile(compiled) as parts, _Reproducible(out / compiled.name, "w") as wheel:
        made = {item.filename: item for item in parts.infolist() if not item.is_dir()}
        names = {*files, *made, *added} - {wheel.record_path}
        for name in sorted(names, key=lambda name: (".dist-info/" in name, name)):
            if name in added:
                wheel.writestr(name, added[name])
            elif name in made:
                wheel.writestr(_member(name, made[name].external_attr >> 16), parts.read(name))
            else:
                wheel.writestr(_member(name, files[name].stat().st_mode), files[name].read_bytes())
