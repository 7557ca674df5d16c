"""This very toolkit as a wheel, whether it runs from a checkout or from an installation."""

from __future__ import annotations

from importlib.metadata import distribution
from pathlib import Path

from wheel.wheelfile import WheelFile

import vllm_forge
from vllm_forge import data
from vllm_forge.store.digest import tree_files


def requirements() -> list[str]:
    return distribution("vllm-forge").requires or []


def wheel(folder: Path) -> Path:
    ours, package = distribution("vllm-forge"), Path(vllm_forge.__file__).parent
    files = {name: package / name for name in tree_files(package)}
    for part in (data.MATRIX, data.PATCHES, data.RECIPES):
        files |= {f"_data/{part.name}/{name}": part / name for name in tree_files(part)}
    path = folder / f"vllm_forge-{ours.version}-py3-none-any.whl"
    with WheelFile(path, "w") as archive:
        for name, source in files.items():
            archive.write(str(source), f"vllm_forge/{name}")
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            archive.writestr(f"{archive.dist_info_path}/{name}", ours.read_text(name) or "")
    return path
