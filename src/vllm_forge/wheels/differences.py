"""What differs between two results, or a result and a wheel. Nothing is run."""

from __future__ import annotations

import hashlib
import re
import zipfile
from collections.abc import Iterator

from vllm_forge.envs import uv
from vllm_forge.wheels.artifact import Artifact
from vllm_forge.wheels.manifest import Manifest

Differences = dict[str, dict[str, tuple[str | None, str | None]]]
"""For each part and each name in it, the two values. None stands for one that is not there."""
_Fact = tuple[str, str, object]


def _files(artifact: Artifact) -> Iterator[_Fact]:
    for wheel in artifact.wheels:
        with zipfile.ZipFile(wheel.path) as archive:
            for name in wheel.files:
                unversioned = re.sub(r"^([^-/]+)-[^/]+(\.dist-info/)", r"\1\2", name)
                yield "files", unversioned, hashlib.sha256(archive.read(name)).hexdigest()


def _recorded(record: Manifest) -> Iterator[_Fact]:
    facts = record.model_dump(
        include={"target", "arch", "version", "build_number", "onednn", "forge_version"}
    )
    for name, value in (facts | record.requires.model_dump() | record.toolchain).items():
        yield "build", name, " ".join(value) if isinstance(value, tuple) else value
    for name, file in record.inputs.items():
        yield "sources", name, file.sha256
    for name, state in (
        ("commit", record.git),
        ("plugin commit", record.plugin and record.plugin.git),
    ):
        yield "sources", name, state and state.commit
    for dep in record.deps:
        yield "sources", dep.name, dep.commit or dep.sha256
    for patch in record.patches:
        name = patch.name if patch.project == "vllm" else f"{patch.name} ({patch.project})"
        yield "patches", name, patch.commit or patch.sha256
    for name, added in record.tuning.added.items() if record.tuning else ():
        yield "tuning", name, added.sha256
    for name in record.left_out:
        yield "abilities", name, "left out"
    for variant in record.variants:
        yield "build", variant.name, " ".join(variant.compiled_with)
        for name, ability in variant.abilities.items():
            yield "abilities", f"{variant.name}.{name}", ability.verdict
    if claims := record.plugin and record.plugin.claims:
        yield "abilities", "formats", " ".join(claims.formats or ())
        yield from (("abilities", name, status) for name, status in claims.models.items())
    for check in record.checks:
        yield "checks", check.name, check.status


def _facts(artifact: Artifact, with_record: bool) -> dict[tuple[str, str], str]:
    facts = list(_files(artifact))
    if with_record and artifact.record:
        facts += _recorded(artifact.record)
        facts += (("packages", name, pin.version) for name, pin in uv.pins(artifact.lock).items())
        facts += (("packages", file.file, file.sha256) for file in artifact.record.private_wheels)
    found: dict[tuple[str, str], str] = {}
    for part, name, value in facts:  # a name can come twice, as a check on two CPUs does
        if value is not None and str(value) not in (earlier := found.get((part, name), "")):
            found[part, name] = f"{earlier} {value}".strip()
    return found


def between(first: Artifact, second: Artifact) -> Differences:
    a, b = (_facts(each, bool(first.record and second.record)) for each in (first, second))
    parts = ("build", "sources", "patches", "files", "packages", "tuning", "abilities", "checks")
    found: Differences = {part: {} for part in parts}
    for key in sorted(a.keys() | b.keys()):
        if a.get(key) != b.get(key):
            found[key[0]][key[1]] = a.get(key), b.get(key)
    return found
