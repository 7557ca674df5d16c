"""Whether a wheel keeps the promise of a platform tag, by auditwheel's policies."""

from __future__ import annotations

import csv
import io
import logging
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.utils import parse_wheel_filename

from vllm_forge.wheels.wheel import Wheel

if TYPE_CHECKING:  # auditwheel is slow to import, and a stored verdict needs none of it
    from auditwheel.policy import Policy

FROM_TORCH = ("libtorch*.so", "libc10*.so", "libgomp.so.1")
"""torch has loaded these before vLLM's kernels load, and its copy must be the only one."""
# A GPU wheel gets these from torch's own dependencies or from the driver.
_FROM_ELSEWHERE = frozenset({*FROM_TORCH, "libcuda*.so*", "libnvrtc.so*"})
_SHOWN = 5


def some(items: list[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more


def _glibc(platform: str) -> tuple[int, ...]:
    found = re.match(r"manylinux_(\d+)_(\d+)_", platform)
    return (int(found[1]), int(found[2])) if found else ()


def glibc(file_name: str) -> str:
    """The oldest that a manylinux wheel's name allows; 2.17 for the tags without a number."""
    found = (_glibc(tag.platform) for tag in parse_wheel_filename(file_name)[3])
    return ".".join(map(str, min(filter(None, found), default=(2, 17))))


def _policy(platform: str, arch: str) -> Policy | None:
    """A tag between two of auditwheel's policies is held to the older one."""
    from auditwheel.architecture import Architecture
    from auditwheel.libc import Libc
    from auditwheel.policy import WheelPolicies

    policies = WheelPolicies(libc=Libc.GLIBC, arch=Architecture(arch))
    fitting = (
        p for p in policies if platform in p.aliases or () < _glibc(p.name) <= _glibc(platform)
    )
    return max(fitting, key=lambda policy: _glibc(policy.name), default=None)


def too_new(wheel: Wheel, platform: str) -> list[str]:
    """The symbols that the wheel needs and a system of that manylinux tag need not have."""
    found: set[str] = set()
    for arch in {library.arch for library in wheel.libraries.values()}:
        policy = _policy(platform, arch)
        known = policy.symbol_versions if policy else {}
        for library in wheel.libraries.values():
            for symbol, version in library.imports.items():
                family, _, number = version.partition("_")
                if family in known and number not in known[family]:
                    found.add(f"{symbol}@{version}")
    return sorted(found)


def _libraries_alone(wheel: Wheel, folder: Path) -> Path:
    """auditwheel would unpack thousands of Python files to find them."""
    path = folder / wheel.path.name
    with zipfile.ZipFile(wheel.path) as whole, zipfile.ZipFile(path, "w") as part:
        for name in wheel.libraries:
            with whole.open(name) as source, part.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(source, copy)
        record = io.StringIO()
        csv.writer(record).writerows((name, "", "") for name in wheel.libraries)
        part.writestr("part.dist-info/RECORD", record.getvalue())
    return path


def violations(wheel: Wheel, platform: str, provided: Collection[str] = ()) -> Iterator[str]:
    from auditwheel.architecture import Architecture
    from auditwheel.libc import Libc
    from auditwheel.wheel_abi import analyze_wheel_abi

    for name, library in wheel.libraries.items():
        if not platform.endswith(library.arch):
            yield f"it is tagged {platform}, but {name} is for {library.arch}"
            return
    arch = next(iter(wheel.libraries.values())).arch
    claimed = _policy(platform, arch)
    if claimed is None:
        yield f"{platform} promises no system that it runs on; a manylinux tag would"
        return
    logging.getLogger("auditwheel").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        analysis = analyze_wheel_abi(
            Libc.GLIBC,
            Architecture(arch),
            _libraries_alone(wheel, Path(folder)),
            _FROM_ELSEWHERE.union(provided),
            disable_isa_ext_check=False,
            allow_graft=False,
            args_ldpaths="",
        )
    if analysis.overall_policy < claimed:
        needs = sorted(analysis.external_refs[claimed.name].libs) + too_new(wheel, platform)
        yield (
            f"auditwheel allows {analysis.overall_policy.name}, not {claimed.name}: "
            f"it needs {some(needs) or 'a newer system'}"
        )
