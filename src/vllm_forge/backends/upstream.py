"""What upstream's own packaging says: the metadata, the files that it ships, and its extensions."""

from __future__ import annotations

import filecmp
import json
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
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
from vllm_forge.errors import BuildError, RequestError
from vllm_forge.matrix.schema import RequirementRules
from vllm_forge.sources.names import readable
from vllm_forge.sources.selection import Record
from vllm_forge.sources.tree import Source
from vllm_forge.store.digest import file_sha256, tree_files, value_sha256
from vllm_forge.wheels.policy import some

# setuptools puts this test last, after the requirement's own marker in brackets.
_EXTRA = re.compile(r"""(?:^|(?P<own>.*) and )extra == "(?P<extra>[^"]+)"$""")
_RUST_FRONT_END = re.compile(r"vllm\.(vllm-rs|_rust_\w+)")
_OURS_TO_DEFINE = re.compile(
    r"CMAKE_(BUILD_TYPE|\w+_LAUNCHER|JOB_POOL\w+)|VLLM_(PYTHON_\w+|TARGET_DEVICE)|FETCHCONTENT_BASE_DIR"
)
TREE = "<source>"
"""Stands for the top of the source in the value of a CMake variable."""
_VERSION_FILE = "vllm/_version.py"


@dataclass(frozen=True)
class Extension:
    name: str
    """As it is imported."""
    targets: tuple[str, ...]
    components: tuple[str, ...]
    """What CMake builds for it, and what it installs."""
    optional: bool = False
    """It need not make a library."""

    @property
    def stem(self) -> str:
        """Its library's name in the wheel, without the ending."""
        return self.name.replace(".", "/")


@dataclass(frozen=True)
class Upstream:
    distribution: Distribution
    files: dict[str, Path]
    """By their names in the wheel. Scripts and `data_files` are under `.data/`."""
    extensions: tuple[Extension, ...]
    defines: dict[str, str]
    """The CMake variables that setup.py sets, apart from those that are ours to choose."""

    @property
    def metadata(self) -> Message:
        return message_from_string(self.distribution.read_text("METADATA") or "")


def _apart_from_kernels(ctx: Context, source: Source) -> str:
    """A hash of the source that an edit under csrc/ does not change, though a new file does."""

    def make(folder: Path) -> None:
        digest = value_sha256(
            {
                name: name.startswith("csrc/") or file_sha256(source.path / name)
                for name in tree_files(source.path)
            }
        )
        (folder / "sha256").write_text(digest, encoding="ascii")

    return (ctx.store.entry("digests", source.key, make) / "sha256").read_text(encoding="ascii")


def _list_as_tracked(tree: Path) -> None:
    """setuptools ships the data files that git tracks, and without git those of this list."""
    shutil.rmtree(tree / "vllm.egg-info", ignore_errors=True)
    record = Record.of(tree)
    names = "\n".join(sorted(set(tree_files(tree)).difference(record.untracked)))
    for path in (tree / name for name in record.withheld):  # to see if setup.py asks for them
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tree / "vllm.egg-info").mkdir()
    (tree / "vllm.egg-info/SOURCES.txt").write_text(names, "utf-8", "replace")


def _keep_generated(shipped: Path, source: Path, out: Path) -> None:
    """Those of the shipped files that the source does not have under the same name."""
    for name in tree_files(shipped):
        original = source / name
        if not original.is_file() or not (
            name == _VERSION_FILE or filecmp.cmp(original, shipped / name, shallow=False)
        ):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(shipped / name, out / name)


def _check_buildable(ctx: Context, answer: dict[str, Any]) -> None:
    others = [each["name"] for each in answer["extensions"] if not each["targets"]]
    others += [name for name, is_optional in answer["rust"].items() if not is_optional]
    if others:
        raise RequestError(
            f"setup.py builds {', '.join(others)} by other means than the CMakeLists.txt beside "
            "it, which is all that we build.",
            "Define it there with `define_extension_target`, and list it as a `CMakeExtension`. "
            "Or build it yourself, and name the library in `package_data`.",
        )
    for name in answer["rust"]:
        if not _RUST_FRONT_END.fullmatch(name):
            ctx.reporter.warn(f"we compile no Rust, so the wheel lacks the optional {name}")


def _check_whole(ctx: Context, source: Path, shipped: Collection[str]) -> None:
    record = Record.of(source)
    if lost := [n for n in record.withheld if n in shipped and not (source / n).exists()]:
        raise RequestError(
            f"setup.py ships {readable(some(lost))}, which your source ignores, or which looks "
            "like the result of an earlier build.",
            f"Add the line `!/{readable(lost[0])}` to .gitignore, after one for each ignored "
            "folder above it. If the wheel should not hold the file, delete it.",
        )
    if left := [name for name in record.untracked if name not in shipped]:
        ctx.reporter.warn(
            f"the wheel lacks {readable(some(left))}: setup.py ships a data file only if git "
            "tracks it, or if `package_data` or MANIFEST.in names it"
        )


def describe(
    ctx: Context,
    source: Source,
    release: str,
    device: str,
    tools: Venv,
    arch: str = "",
    cpu_flags: Sequence[str] = (),
) -> Upstream:
    """setup.py sees `arch` and `cpu_flags` in place of this machine's."""

    def make(folder: Path) -> None:
        env = process.environment(path=[tools.bin]) | {
            "PYTHONPATH": str(data.RECIPES / "torch_stub"),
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
            _list_as_tracked(tree)
            answer = scratch / "answer.json"
            ask = (tools.python, data.RECIPES / "ask_setup.py", arch, " ".join(cpu_flags), answer)
            ship: process.Argv = [
                *("build_py", "--build-lib", shipped),
                *("build_scripts", "--build-dir", shipped / ".data/scripts", "--executable=python"),
                *("install_data", "--install-dir", shipped / ".data/data"),
            ]
            ctx.run([*ask, "dist_info", "-o", folder], failure, env=env, cwd=tree)
            ctx.run([*ask, *ship], failure, env=env, cwd=tree)
            _keep_generated(shipped, source.path, folder / "generated")
            said = json.loads(answer.read_bytes()) | {"files": list(tree_files(shipped))}
            for each in said["extensions"]:
                each["defines"] = [d.replace(str(tree.resolve()), TREE) for d in each["defines"]]
        (folder / "answer.json").write_text(json.dumps(said), encoding="utf-8")

    inputs = [_apart_from_kernels(ctx, source), release, device, tools, arch, cpu_flags]
    folder = ctx.store.entry("metadata", inputs, make)
    answer = json.loads((folder / "answer.json").read_bytes())
    _check_buildable(ctx, answer)
    _check_whole(ctx, source.path, set(answer["files"]))
    files = {name: source.path / name for name in answer["files"]}
    if (generated := folder / "generated").is_dir():
        files |= {name: generated / name for name in tree_files(generated)}
    extensions = tuple(
        Extension(each["name"], tuple(each["targets"]), tuple(each["components"]), each["optional"])
        for each in answer["extensions"]
    )
    given = (text.partition("=") for each in answer["extensions"] for text in each["defines"])
    defines = {name.partition(":")[0]: value for name, _, value in given}
    defines = {name: defines[name] for name in defines if not _OURS_TO_DEFINE.fullmatch(name)}
    return Upstream(Distribution.at(next(folder.glob("*.dist-info"))), files, extensions, defines)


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
