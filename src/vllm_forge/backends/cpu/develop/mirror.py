"""A tree of links to the checkout's files, with copies of those that our steering changes."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm_forge.backends.cpu import additions, project, recipe, reuse, tuning
from vllm_forge.backends.cpu.audit import VARIANTS_FILE
from vllm_forge.backends.cpu.develop import hook, state
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.errors import ForgeError, RequestError
from vllm_forge.sources import tree
from vllm_forge.store import files, inventory, locks
from vllm_forge.store.digest import file_sha256, toolkit_sha256, value_sha256

_STEERED = "steered.sha256"
_BUILT = re.compile("|".join([r"vllm/\w+\.abi3\.so", "vllm/libs/.*", *reuse.GENERATED]))
"""The compile puts these in the mirror. In the checkout, they are from another build."""


def _originals(checkout: Path) -> dict[str, str]:
    """The place of each file in the mirrored folders, and of everything else at the top."""
    found = {path.name: str(path) for path in checkout.iterdir() if path.name != ".git"}
    for name in hook.MIRRORED:
        if Path(found.pop(name, "/dev/null")).is_dir():
            walked = inventory.walk(str(checkout / name), f"{name}/")
            found |= {inside: entry.path for inside, entry in walked}
    return {name: place for name, place in found.items() if not _BUILT.fullmatch(name)}


def _read_by_steering(
    plan: CpuPlan, patches: list[tree.Patch], originals: Mapping[str, str]
) -> Iterator[str]:
    named = {path for patch in patches for path in patch.paths} | tuning.paths(plan.tuning.wanted)
    packages = tuple(path.partition("*")[0] for path in named if "*" in path)
    probes = recipe.load().probes
    for name, place in originals.items():
        is_code = name.startswith("vllm/") and name.endswith(".py") and Path(place).is_file()
        if name in named or (
            is_code and (name.startswith(packages) or probes.may_be_in(Path(place).read_bytes()))
        ):
            yield name


def _steer(plan: CpuPlan, patches: list[tree.Patch], read: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files that the steering changes or adds."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, content in read.items():
            files.write(folder / name, content)
        tree.change(folder, patches, additions.Additions(plan.tuning.wanted), plan.release.version)
        fitted = plan.with_tuning(tuning.Outcome.read(plan.tuning.wanted, folder))
        files.write(folder / VARIANTS_FILE, additions.variants_json(plan.target, fitted.variants))
        made = {name: Path(entry).read_bytes() for name, entry in inventory.walk(temporary)}
    return {name: content for name, content in made.items() if content != read.get(name)}


def _copies(mirror: Path) -> dict[str, bytes]:
    entries = inventory.walk(str(mirror))
    return {
        name: Path(entry).read_bytes()
        for name, entry in entries
        if not (entry.is_symlink() or _BUILT.fullmatch(name))
    }


def _arrange(mirror: Path, links: Mapping[str, str], copies: Mapping[str, bytes]) -> None:
    """What is right stays untouched, since ninja and Python go by its date."""
    right = set()
    for name, entry in list(inventory.walk(str(mirror))):
        if entry.is_symlink():
            is_right = name not in copies and str(Path(entry).readlink()) == links.get(name)
        else:
            is_right = Path(entry).read_bytes() == copies.get(name)
        if is_right:
            right.add(name)
        elif not _BUILT.fullmatch(name):
            files.remove_listed([Path(entry)], mirror)
    for name in (links.keys() | copies.keys()) - right:
        files.remove(path := mirror / name)  # a folder that has become a file
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in copies:
            path.write_bytes(copies[name])
            path.chmod(0o444)  # an edit here would be lost
        else:
            path.symlink_to(links[name])


def renew(home: Path, known: state.State) -> CpuPlan:
    """Returns the plan with the tuning that fits the checkout as it is now."""
    plan, mirror = known.plan, home / project.SOURCE
    if not (known.checkout / "vllm").is_dir():
        raise RequestError(
            f"The checkout is no longer at {known.checkout}.", "Run `develop` with its new place."
        )
    with locks.exclusive(home / "mirror.lock", lambda: None):
        now, last = hook.stamp(str(known.checkout)), home / hook.STAMP
        if not last.exists() or last.read_text(encoding="ascii") != now:
            mirror.mkdir(exist_ok=True)
            originals, patches = _originals(known.checkout), tree.series((), plan.steering.patches)
            names = list(_read_by_steering(plan, patches, originals))
            hashes = {name: file_sha256(Path(originals[name])) for name in names}
            key, earlier = value_sha256([known.key, toolkit_sha256(), hashes]), home / _STEERED
            if earlier.exists() and earlier.read_text(encoding="ascii") == key:
                copies = _copies(mirror)
            else:
                copies = _steer(plan, patches, {n: Path(originals[n]).read_bytes() for n in names})
            last.unlink(missing_ok=True)
            earlier.unlink(missing_ok=True)
            _arrange(mirror, originals, copies)
            files.write(earlier, key)
            files.write(last, now)
        return plan.with_tuning(tuning.Outcome.read(plan.tuning.wanted, mirror))


def main(home: Path) -> str | None:
    """For `hook`, which shows what goes wrong as an ImportError."""
    if not (known := state.read(home)):
        return f"vllm-forge cannot read {home / hook.STATE}. Run `vllm-forge develop` again."
    try:
        renew(home, known)
    except ForgeError as error:
        return f"{error.message} {error.advice}"
    return None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
