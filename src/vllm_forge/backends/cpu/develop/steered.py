"""Apply the user's patches and our steering, as `build` does, to the few files that they read."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.checks.audit import VARIANTS_FILE
from vllm_forge.backends.cpu.compile import source_changes, tuning
from vllm_forge.backends.cpu.compile.source_changes import Findings
from vllm_forge.backends.cpu.develop import hook
from vllm_forge.backends.cpu.develop.state import State
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.sources import tree
from vllm_forge.store import files, inventory
from vllm_forge.store.digest import file_sha256, toolkit_sha256, value_sha256

FOLDER = "steered"
_KEY = "steered.sha256"


def _read_by_steering(
    plan: CpuPlan, patches: list[tree.Patch], originals: Mapping[str, str]
) -> Iterator[str]:
    named = {path for patch in patches for path in patch.paths} | tuning.paths(plan.tuning.wanted)
    named.update(tuning.modules(recipe.FOLDER / "python"))
    packages = tuple(path.partition("*")[0] for path in named if "*" in path)
    probes = recipe.load().probes
    for name, place in originals.items():
        is_code = name.startswith("vllm/") and name.endswith(".py") and Path(place).is_file()
        if name in named or (
            is_code and (name.startswith(packages) or probes.may_be_in(Path(place).read_bytes()))
        ):
            yield name


def _copy(known: State, patches: list[tree.Patch], read: Mapping[str, str], folder: Path) -> None:
    for name, place in read.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(place, folder / name)
        (folder / name).chmod(Path(place).stat().st_mode | 0o600)
    # Which folders exist tells how many of them to drop from the names in a patch.
    for above in {up for patch in patches for path in patch.paths for up in Path(path).parents}:
        if ".." not in above.parts and (known.checkout / above).is_dir():
            (folder / above).mkdir(parents=True, exist_ok=True)


def _examine(known: State, patches: list[tree.Patch], originals: Mapping[str, str]) -> Findings:
    """This reads every kernel. It is apart from the steering, which is too slow for each edit."""
    users: list[tree.Patch] = [patch for patch in patches if patch.origin == "user"]
    if not users:
        return source_changes.find(known.plan, known.checkout)
    patched = {path for patch in users for path in patch.paths}
    read = {
        name: place
        for name, place in originals.items()
        if (name in patched or name.startswith((*hook.MIRRORED, "CMake"))) and Path(place).is_file()
    }
    with tempfile.TemporaryDirectory() as temporary:
        _copy(known, users, read, Path(temporary))
        tree.change(Path(temporary), users, None, None)
        return source_changes.find(known.plan, Path(temporary))


def changes(
    home: Path, known: State, patches: list[tree.Patch], originals: Mapping[str, str]
) -> dict[str, Path | None]:
    """The place of each file that is changed or added, and None for each that is deleted."""
    folder, last = home / FOLDER, home / _KEY
    names = _read_by_steering(known.plan, patches, originals)
    read = {name: originals[name] for name in names if Path(originals[name]).is_file()}
    signatures = {name: hook.signature(place) for name, place in read.items()}
    hashes = {name: file_sha256(Path(place)) for name, place in read.items()}
    plan, found = known.plan, _examine(known, patches, originals)
    inputs = [hashes, [patch.key for patch in patches], found.misfits, known.broken_tuning]
    key = value_sha256([known.key, toolkit_sha256(), *inputs])
    if not (folder.exists() and last.exists() and last.read_text(encoding="ascii") == key):
        last.unlink(missing_ok=True)
        files.remove(folder)
        _copy(known, patches, read, folder)
        tree.change(folder, patches, source_changes.CpuChanges(plan, found), plan.release.version)
        variants = source_changes.fitted(plan, folder).variants
        files.write(folder / VARIANTS_FILE, source_changes.variants_json(plan.target, variants))
        if all(hook.signature(place) == signatures[name] for name, place in read.items()):
            files.write(last, key)
    Findings(misfits=Findings.read(folder).misfits, steps=found.steps).write(folder)
    made = {name: Path(entry) for name, entry in inventory.walk(str(folder))}
    return dict.fromkeys(read.keys() - made.keys()) | {
        name: path
        for name, path in made.items()
        if path.is_symlink() or file_sha256(path) != hashes.get(name)
    }
