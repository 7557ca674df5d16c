"""Check installed packages against their RECORD files.

uv checks a wheel when it downloads it, and trusts its cache from then on. Installed files are hard
links into that cache, so damage to one environment would pass to every later one.
"""

from __future__ import annotations

import base64
import csv
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_forge.store.digest import file_sha256


def _as_recorded(path: Path) -> str:
    if not path.is_file():
        return ""
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(file_sha256(path))).decode()[:-1]


def damaged(site: Path) -> list[str]:
    """The packages in `site` with a file that is not as its wheel had it."""
    owners: defaultdict[str, dict[str, str]] = defaultdict(dict)  # two may ship the same name
    for record in site.glob("*.dist-info/RECORD"):
        package = canonicalize_name(record.parent.name.partition("-")[0])
        for row in csv.reader(record.read_text(encoding="utf-8", errors="replace").splitlines()):
            if len(row) == 3 and row[1].startswith("sha256=") and not row[0].endswith(".pyc"):
                owners[row[0]][row[1].rstrip("=")] = package
    pool = ThreadPoolExecutor(4)
    try:
        found = zip(
            owners.values(), pool.map(_as_recorded, map(site.joinpath, owners)), strict=True
        )
        return sorted({name for by, now in found if now not in by for name in by.values()})
    finally:
        pool.shutdown(cancel_futures=True)
