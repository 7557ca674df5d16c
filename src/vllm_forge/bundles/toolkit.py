"""This very toolkit as a wheel, whether it runs from a checkout or from an installation."""

from __future__ import annotations

from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipInfo

from wheel.wheelfile import WheelFile

import vllm_forge
from vllm_forge import data
from vllm_forge.store.digest import tree_files


def requirements() -> list[str]:
    return distribution("vllm-forge").requires or []


class _Dateless(WheelFile):
    """Always the same bytes, or an image's later layers would be built anew each time."""

    def writestr(self, *arguments: Any, **options: Any) -> None:
        member, *rest = arguments  # it writes RECORD by name, and so with today's date
        super().writestr(ZipInfo(member) if isinstance(member, str) else member, *rest, **options)


def wheel(folder: Path) -> Path:
    ours, package = distribution("vllm-forge"), Path(vllm_forge.__file__).parent
    files = {name: package / name for name in tree_files(package)}
    for part in (data.MATRIX, data.PATCHES, data.RECIPES):
        files |= {f"_data/{part.name}/{name}": part / name for name in tree_files(part)}
    path = folder / f"vllm_forge-{ours.version}-py3-none-any.whl"

    def add(name: str, content: bytes, is_program: int = 0) -> None:
        member = ZipInfo(name)
        member.external_attr = (0o100755 if is_program else 0o100644) << 16
        archive.writestr(member, content, ZIP_DEFLATED)

    with _Dateless(path, "w") as archive:
        for name, source in files.items():
            add(f"vllm_forge/{name}", source.read_bytes(), source.stat().st_mode & 0o100)
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            add(f"{archive.dist_info_path}/{name}", (ours.read_text(name) or "").encode())
    return path
