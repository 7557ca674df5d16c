"""The packages that the user has put into a prefix. They stay, or we stop before any change."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.markers import UndefinedComparison
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, canonicalize_version

from vllm_forge.envs import records
from vllm_forge.errors import RequestError


@dataclass(frozen=True)
class Package:
    version: str
    requires: Collection[str]
    extras: Collection[str] = ()
    """Those that are asked for."""


def read(infos: Mapping[str, Path]) -> dict[str, Package]:
    return {
        name: Package(records.version_of(info), PathDistribution(info).requires or ())
        for name, info in infos.items()
    }


def _canonical(pin: str) -> tuple[str, str]:
    name, _, version = pin.partition("==")
    return name, canonicalize_version(version)


def find(site: Path, ours: Iterable[str]) -> dict[str, Path]:
    """`ours` is what we may have installed, as NAME==VERSION. We use uv, and only wheels."""

    def says(info: Path, file: str) -> str:
        return PathDistribution(info).read_text(file) or ""

    known = set(map(_canonical, ours))
    return {
        name: info
        for name, info in records.installed(site).items()
        if (name, canonicalize_version(records.version_of(info))) not in known
        or says(info, "INSTALLER").strip() not in ("uv", "")
        or any(kind in says(info, "direct_url.json") for kind in ('"dir_info"', '"vcs_info"'))
    }


def before_vllm(site: Path, names: Collection[str]) -> set[str]:
    """Ours, in a prefix that has no list of them: we install vLLM last."""
    infos = records.installed(site)
    dates = {n: file.stat().st_mtime_ns for n, i in infos.items() for file in i.glob("RECORD")}
    earlier = (name for name in names if name in dates and dates[name] <= dates.get("vllm", 0))
    return {f"{name}=={records.version_of(infos[name])}" for name in earlier}


def _needs(
    packages: Mapping[str, Package], roots: Iterable[str], python: str
) -> Iterator[tuple[str, str, Requirement]]:
    """Each package that `roots` lead to, with the name and the whole of each requirement."""
    todo = [(name, extra) for name in roots for extra in ("", *packages[name].extras)]
    done = set(todo)
    for name, extra in todo:
        where = {"extra": extra, "python_version": python, "python_full_version": f"{python}.99"}
        for text in packages[name].requires if name in packages else ():
            with suppress(InvalidRequirement, UndefinedComparison):
                if (need := Requirement(text)).marker is None or need.marker.evaluate(where):
                    yield name, (other := canonicalize_name(need.name)), need
                    todo += (more := {(other, each) for each in ("", *need.extras)} - done)
                    done |= more


def dependencies(theirs: Mapping[str, Path], site: Path, python: str) -> set[str]:
    held = read(records.installed(site)) if theirs else {}
    return {other for _, other, _ in _needs(held, theirs, python)}


def _unmet(packages: Mapping[str, Package], theirs: Collection[str], python: str) -> set[str]:
    found = set()
    for name, other, need in _needs(packages, packages, python):
        held = packages.get(other)
        if (name in theirs or other in theirs) and not (
            held and need.specifier.contains(held.version, prereleases=True)
        ):
            has = f"{'your ' * (other in theirs)}{other} {held.version}" if held else f"no {other}"
            who = f"{'your ' * (name in theirs)}{name}"
            found.add(f"{who} needs {other}{need.specifier}, and the prefix would have {has}")
    return found


def refuse_conflicts(
    site: Path, theirs: Collection[str], future: Mapping[str, Package], python: str
) -> None:
    """A conflict that the prefix already has is the user's own choice."""
    now = _unmet(read(records.installed(site)), theirs, python)
    if new := sorted(_unmet(future, theirs, python) - now):
        raise RequestError(
            "\n".join(["This conflicts with packages that you installed:", *new[:10]]),
            "Nothing was changed. Uninstall or update your packages, or choose another --prefix.",
        )
