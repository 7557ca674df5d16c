"""What upstream's own packaging says: the metadata, and the files that it would ship."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from email import message_from_string
from email.message import Message
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from vllm_forge import data, process
from vllm_forge.context import Context, Failure
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import BuildError
from vllm_forge.matrix.schema import RequirementRules
from vllm_forge.sources.tree import Source
from vllm_forge.store.digest import file_sha256, tree_files, value_sha256

# setuptools puts this test last, after the requirement's own marker in brackets.
_EXTRA = re.compile(r"""(?:^|(?P<own>.*) and )extra == "(?P<extra>[^"]+)"$""")


@dataclass(frozen=True)
class Upstream:
    distribution: Distribution
    files: frozenset[str]

    @property
    def metadata(self) -> Message:
        return message_from_string(self.distribution.read_text("METADATA") or "")


def _apart_from_kernels(ctx: Context, source: Source) -> str:
    """A hash of the source that an edit under csrc/ does not change. setup.py never looks there."""

    def make(folder: Path) -> None:
        names = (name for name in tree_files(source.path) if not name.startswith("csrc/"))
        digest = value_sha256({name: file_sha256(source.path / name) for name in names})
        (folder / "sha256").write_text(digest, encoding="ascii")

    return (ctx.store.entry("digests", source.key, make) / "sha256").read_text(encoding="ascii")


def describe(ctx: Context, source: Source, release: str, device: str, tools: Venv) -> Upstream:
    stub = data.RECIPES / "torch_stub"

    def make(folder: Path) -> None:
        env = process.environment(path=[tools.bin]) | {
            "PYTHONPATH": str(stub),
            "PYTHONDONTWRITEBYTECODE": "1",
            "SETUPTOOLS_SCM_PRETEND_VERSION": release,
            "VLLM_TARGET_DEVICE": device,
        }
        failure = Failure(
            BuildError, "vLLM's setup.py could not describe the package.", "Check your patches."
        )
        with ctx.store.scratch() as scratch:
            # setup.py writes into its tree, and the stored one must not change.
            tree, shipped = shutil.copytree(source.path, scratch / "tree"), scratch / "shipped"
            # The archive's own list of files is the CUDA build's, from a git checkout.
            shutil.rmtree(tree / "vllm.egg-info", ignore_errors=True)
            for command in (["dist_info", "-o", folder], ["build_py", "--build-lib", shipped]):
                ctx.run([tools.python, "setup.py", "-q", *command], failure, env=env, cwd=tree)  # type: ignore[list-item]
            names = sorted(str(p.relative_to(shipped)) for p in shipped.rglob("*") if p.is_file())
        (folder / "files.txt").write_text("\n".join(names), encoding="utf-8")

    inputs = [_apart_from_kernels(ctx, source), release, device, tools]
    folder = ctx.store.entry("metadata", inputs, make)
    files = frozenset((folder / "files.txt").read_text(encoding="utf-8").splitlines())
    return Upstream(Distribution.at(next(folder.glob("*.dist-info"))), files)


def requirements(texts: Iterable[str], rules: RequirementRules) -> dict[str, list[str]]:
    """Upstream's requirements after our rules, by extra. The unconditional ones are under ""."""
    groups: dict[str, list[str]] = {"": []}
    for text in texts:
        requirement, extra = Requirement(text), ""
        name = canonicalize_name(requirement.name)
        if name in rules.drop:
            continue
        if name in rules.drop_local_version:
            public = (str(spec).partition("+")[0] for spec in requirement.specifier)
            requirement.specifier = SpecifierSet(",".join(public))
        if found := _EXTRA.match(str(requirement.marker)):
            requirement.marker = Marker(found["own"]) if found["own"] else None
            extra = found["extra"]
        groups.setdefault(extra, []).append(str(requirement))
    return groups


def links(distribution: Distribution, rules: RequirementRules) -> dict[str, tuple[str, ...]]:
    """Of the requirements that we drop, those that name a wheel by its address."""
    found: dict[str, tuple[str, ...]] = {}
    for each in map(Requirement, distribution.requires or ()):
        if (name := canonicalize_name(each.name)) in rules.drop and str(each.url).endswith(".whl"):
            found[name] = (*found.get(name, ()), str(each))
    return found


def project_table(
    distribution: Distribution, version: str, rules: RequirementRules
) -> dict[str, Any]:
    """Upstream's metadata as a [project] table, with our version and requirement rules."""
    metadata = distribution.metadata
    groups = requirements(distribution.requires or (), rules)
    entry_points: dict[str, dict[str, str]] = {}
    for entry in distribution.entry_points:
        entry_points.setdefault(entry.group, {})[entry.name] = entry.value
    fields = metadata.json
    table = {
        "name": fields["name"],
        "version": version,
        "description": fields.get("summary"),
        "readme": {
            "text": fields.get("description", ""),
            "content-type": fields.get("description_content_type", "text/plain"),
        },
        "requires-python": fields.get("requires_python"),
        "license": fields.get("license_expression"),
        "license-files": metadata.get_all("License-File"),
        "authors": [{"name": name} for name in metadata.get_all("Author", [])],
        "classifiers": metadata.get_all("Classifier"),
        "urls": dict(line.split(", ", 1) for line in metadata.get_all("Project-URL", [])),
        "dependencies": groups[""],
        "optional-dependencies": {
            extra: groups.get(extra, []) for extra in metadata.get_all("Provides-Extra", [])
        },
        "scripts": entry_points.pop("console_scripts", None),
        "entry-points": entry_points,
    }
    return {key: value for key, value in table.items() if value}


def copy_licences(table: dict[str, Any], source: Source, project: Path) -> None:
    for name in table.get("license-files", ()):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.path / name, project / name)
