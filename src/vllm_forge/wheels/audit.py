"""The static checks of a wheel: tags, ELF, metadata and contents. Nothing in it is run."""

from __future__ import annotations

import csv
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from auditwheel.error import AuditwheelError
from packaging.requirements import Requirement
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name
from wheel.wheelfile import WheelError, WheelFile

from vllm_forge.envs import uv
from vllm_forge.wheels import policy
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.policy import some
from vllm_forge.wheels.wheel import DAMAGE, Wheel

_ONLY_ONE_COPY = ("libstdc++*", "libgomp*")
_PROBLEMS_SHOWN = 5


@dataclass
class Audit:
    wheel: Wheel
    expected_files: Collection[str] = ()
    """What the build knows must be there, beyond what any vLLM wheel has."""
    provided: Collection[str] = ()
    """Libraries that it may need without bundling them, beyond torch's."""
    page_size: int = 0

    def checks(self) -> list[Check]:
        return [outcome(part) for part in (self.tags, self.elf, self.metadata, self.contents)]

    def tags(self) -> Iterator[str]:
        wheel = self.wheel
        inside = {tag for text in wheel.wheel_file.get_all("Tag", []) for tag in parse_tag(text)}
        if inside != wheel.tags:
            yield f"its name and its WHEEL file differ in tags ({some(sorted(map(str, inside)))})"
        if any(tag.abi == "abi3" for tag in wheel.tags):
            for name in wheel.libraries:
                if re.search(r"\.cpython-\d+[^/]*\.so$", name):
                    yield f"it is tagged abi3, but {name} is for one Python only"
        if wheel.libraries:
            for platform in wheel.platforms:
                yield from policy.violations(wheel, platform, self.provided)

    def elf(self) -> Iterator[str]:
        libraries = self.wheel.libraries
        bundled = {posixpath.basename(name) for name in libraries}
        bundled -= {name for name in bundled if any(fnmatchcase(name, p) for p in self.provided)}
        for name, library in libraries.items():
            folder, base = posixpath.split(name)
            if any(fnmatchcase(base, pattern) for pattern in _ONLY_ONE_COPY):
                yield f"{name} is a second copy of a library that torch loads"
            if library.page_size < (page := self.page_size):
                yield (
                    f"{name} is aligned to {library.page_size >> 10} KiB, so it does not load "
                    f"where pages are {page >> 10} KiB"
                )
            for path in library.search_paths:
                if not path.startswith(("$ORIGIN", "${ORIGIN}")):
                    yield f"{name} looks for libraries in {path!r}, a folder of its build machine"
            paths = (path.replace("${ORIGIN}", "$ORIGIN") for path in library.search_paths)
            places = [path.replace("$ORIGIN", folder or ".") for path in paths]
            for needed in bundled.intersection(library.needed):
                if not any(posixpath.normpath(f"{p}/{needed}") in libraries for p in places):
                    yield f"{name} cannot find the bundled {needed}"

    def metadata(self) -> Iterator[str]:
        from packaging.metadata import Metadata  # slow to import

        wheel = self.wheel
        try:
            metadata = Metadata.from_email(wheel.metadata.as_string(), validate=False)
            name, version = metadata.name, metadata.version
            requirements = [Requirement(text) for text in wheel.requirements]
        except ValueError as error:
            yield f"its METADATA is malformed: {error}"
            return
        if (canonicalize_name(name), version) != (wheel.name, wheel.version):
            yield f"its METADATA says {name} {version}, its name {wheel.name} {wheel.version}"
        for requirement in requirements:
            if requirement.url or any("+" in spec.version for spec in requirement.specifier):
                yield f"the main index cannot supply {requirement.name}{requirement.specifier}"

    def bare_version(self) -> Iterator[str]:
        if "vllm/_version.py" in self.wheel.files:
            text = self.wheel.text("vllm/_version.py")
            found = re.search(r"""^__version__ = .*?['"](.*)['"]""", text, re.MULTILINE)
            if not found or found[1] != self.wheel.version.public:
                yield f"vllm.__version__ is not {self.wheel.version.public}, which plugins expect"

    def contents(self) -> Iterator[str]:
        wheel = self.wheel
        with WheelFile(wheel.path) as archive:
            for name, count in Counter(archive.namelist()).items():
                if count > 1:
                    yield f"it holds {name} {count} times"
                if name.startswith("/") or ".." in re.split(r"[/\\]", name):
                    yield f"its member {name} would be installed outside the environment"
            for name in wheel.files:
                with archive.open(name) as member:  # reading checks it against RECORD
                    while member.read(1 << 20):
                        pass
            rows = archive.read(archive.record_path).decode().splitlines()
        recorded = {row[0] for row in csv.reader(rows) if row}
        if lost := sorted(
            {*recorded, *self.expected_files, f"{wheel.package}/_version.py"} - wheel.files
        ):
            yield f"it lacks {some(lost)}"


def lock_beside(wheels: Sequence[Wheel], lock: str) -> Check:
    def one_vllm() -> Iterator[str]:
        for wheel in wheels:
            if pin := uv.pins(lock).get(wheel.name):
                yield f"the lock pins {wheel.name} {pin.version}, which {wheel.path.name} provides"

    return outcome(one_vllm)


def outcome(part: Callable[[], Iterator[str]]) -> Check:
    """The check that `part` is named for. It yields the problems that it finds."""
    try:
        problems = list(dict.fromkeys(part()))
    except (*DAMAGE, WheelError, AuditwheelError, ValueError, RuntimeError) as error:
        problems = [str(error)]
    reason = "; ".join(problems[:_PROBLEMS_SHOWN]) or None
    return Check(
        name=f"audit.{part.__name__}", status="failed" if reason else "passed", reason=reason
    )
