"""Check installed packages against their RECORD files.

uv checks a wheel when it downloads it, and trusts its cache from then on. The files of a build's
environments are hard links into that cache, so damage to one would pass to every later one.
"""

from __future__ import annotations

import base64
import csv
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_forge.store import files
from vllm_forge.store.digest import file_sha256


def _package(name: str) -> str:
    return canonicalize_name(name.partition("-")[0])


def installed(site: Path) -> dict[str, Path]:
    """The dist-info folder of each package."""
    return {_package(info.name): info for info in site.glob("*.dist-info")}


def version_of(info: Path) -> str:
    return info.stem.partition("-")[2]


def _rows(record: bytes) -> dict[str, str]:
    """Each file's hash, which may be empty."""
    lines = record.decode(errors="replace").replace("\0", "").splitlines()
    return {row[0]: row[1].rstrip("=") for row in csv.reader(lines) if len(row) == 3}


def _listed(info: Path) -> dict[str, str]:
    return _rows((info / "RECORD").read_bytes()) if (info / "RECORD").is_file() else {}


def _shipped(wheel: Path) -> dict[str, str]:
    """Without the files that an installer moves out of site-packages."""
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        record = next(n for n in names if n.count("/") == 1 and n.endswith(".dist-info/RECORD"))
        rows = _rows(archive.read(record))
    return {name: row for name, row in rows.items() if not name.split("/")[0].endswith(".data")}


def _as_recorded(path: Path) -> str:
    if not path.is_file():
        return ""
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(file_sha256(path))).decode()[:-1]


def damaged(
    site: Path, packages: Collection[str], wheels: Iterable[Path] = ()
) -> dict[str, list[Path]]:
    """Those of `packages` in `site` with files that are altered or gone, and these files.

    The RECORD in one of `wheels` counts for more than its installed copy.
    """
    shipped = {_package(wheel.name): _shipped(wheel) for wheel in wheels}
    found: defaultdict[str, list[Path]] = defaultdict(list)
    owners: defaultdict[str, dict[str, str]] = defaultdict(dict)  # two may ship the same name
    for package, info in installed(site).items():
        rows = _listed(info)
        # uv adds INSTALLER to the RECORD once all else is in place.
        if package in packages and f"{info.name}/INSTALLER" not in rows:
            found[package].append(info / "RECORD")
        for name, digest in (rows | shipped.get(package, {})).items():
            if digest.startswith("sha256=") and not name.endswith(".pyc"):
                owners[name][digest] = package
    names = [name for name, by in owners.items() if any(p in packages for p in by.values())]
    pool = ThreadPoolExecutor(4)
    try:
        for name, now in zip(names, pool.map(_as_recorded, map(site.joinpath, names)), strict=True):
            if now not in owners[name]:
                for package in filter(packages.__contains__, owners[name].values()):
                    found[package].append(site / name)
    finally:
        pool.shutdown(cancel_futures=True)
    return dict(found)


def files_of(info: Path) -> list[Path]:
    return [info.parent / name for name in _listed(info)]


def also_in(info: Path, wheel: Path) -> list[Path]:
    """Its files that `wheel` has with the same content."""
    shipped = _shipped(wheel)
    rows = _listed(info).items()
    return [info.parent / name for name, digest in rows if digest and shipped.get(name) == digest]


def uninstall(info: Path, prefix: Path, spared: Collection[Path] = ()) -> None:
    """Only the files that it lists. uv refuses a package that is damaged or half installed."""
    listed = [path for path in files_of(info) if not str(path).startswith(f"{info}/")]
    modules = {path for path in listed if path.suffix == ".py" and path not in spared}
    for folder in {module.parent for module in modules}:
        compiled = folder.glob("__pycache__/*.pyc")
        listed += (p for p in compiled if folder / f"{p.name.partition('.')[0]}.py" in modules)
    files.remove_listed((path for path in listed if path not in spared), prefix)
    files.remove(info)
