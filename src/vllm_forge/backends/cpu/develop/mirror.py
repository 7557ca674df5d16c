"""A tree of links to the checkout's files, with copies of the kernels and of what is patched."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vllm_forge.backends.cpu.compile import reuse, source_changes
from vllm_forge.backends.cpu.develop import hook, loaded, steered
from vllm_forge.backends.cpu.develop.state import State
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.errors import RequestError
from vllm_forge.matrix import options
from vllm_forge.sources import tree
from vllm_forge.sources.names import readable
from vllm_forge.store import files, inventory, locks
from vllm_forge.store.digest import file_sha256

_RECORD = "mirror.json"
_LINK = "-> "
_BUILT = re.compile(r"vllm/(\w+\.abi3\.so|libs/libtcmalloc.*)|.*\.cpython-[\w-]+\.so")
_COPIED = ("csrc/", "cmake/", "CMakeLists.txt")
"""A copy gets a new date when its content changes, and only then, which is what ninja needs."""


@dataclass
class _Record:
    made: dict[str, list[str]] = field(default_factory=dict)
    """What we may have put at each name, as `_content` gives it. Nothing else is ever removed."""
    generated: list[str] = field(default_factory=list)
    """What CMake wrote into the mirror."""
    modules: dict[str, str] = field(default_factory=dict)
    """The signature that each Python file had."""

    @classmethod
    def read(cls, home: Path) -> _Record:
        path = home / _RECORD
        return cls(**json.loads(path.read_bytes())) if path.exists() else cls()

    def save(self, home: Path) -> None:
        files.write(home / _RECORD, json.dumps(vars(self)))


def locked(home: Path) -> AbstractContextManager[None]:
    """Held while the mirror is renewed, and while it is compiled."""
    return locks.exclusive(home / "mirror.lock", lambda: None)


def _content(path: Path | os.DirEntry[str]) -> str:
    return _LINK + os.readlink(path) if path.is_symlink() else file_sha256(Path(path))  # noqa: PTH115


def _held(home: Path) -> dict[str, str]:
    (mirror := home / hook.MIRROR).mkdir(exist_ok=True)
    return {name: _content(entry) for name, entry in inventory.walk(str(mirror))}


def _below(top: Path, folder: str = "") -> dict[str, str]:
    return {each.path[len(f"{top}/") :]: each.path for each in hook.walk(str(top / folder))}


def series(known: State) -> list[tree.Patch]:
    return tree.series(options.patch_files(known.patches), known.plan.steering.patches)


def folders(known: State, patches: list[tree.Patch]) -> list[str]:
    """Those at the top that are mirrored file by file. Each of the others is one link."""
    patched = (path.partition("/")[0] for patch in patches for path in patch.paths if "/" in path)
    return sorted({*hook.MIRRORED, *known.packages, *patched} - {"..", ".git"})


def _originals(known: State, patches: list[tree.Patch]) -> dict[str, str]:
    found = {path.name: str(path) for path in known.checkout.iterdir()}
    for name in (".git", "__pycache__"):
        found.pop(name, None)
    for name in folders(known, patches):
        if (known.checkout / name).is_dir():
            del found[name]
            found |= _below(known.checkout, name)
    # Unless setup.py ships them, these are from another build, and would be taken for ours.
    built = set(filter(_BUILT.fullmatch, found))
    for name in built.difference(known.libraries).union(reuse.GENERATED):
        found.pop(name, None)
    return found


def _refuse_edits(mirror: Path, checkout: Path, edited: list[str], record: _Record) -> None:
    if edited:
        name, more = edited[0], f" So were {len(edited) - 1} more." if edited[1:] else ""
        is_copy = not record.made.get(name, [_LINK])[0].startswith(_LINK)
        advice = (
            f"Make the same edit in {checkout / name}"
            if is_copy
            else f"Move it to {checkout / name}"
        )
        raise RequestError(
            readable(f"{mirror / name} was written in the mirror, not in your checkout.{more}"),
            readable(f"{advice}, and leave no such file in the mirror."),
        )


def _forget_byte_code(path: Path) -> None:
    for each in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
        files.remove_listed([each], path.parent)


def _arrange(
    home: Path, checkout: Path, links: Mapping[str, str], copies: Mapping[str, Path]
) -> None:
    """What is right stays untouched, since ninja and Python go by its date."""
    mirror, record, held = home / hook.MIRROR, _Record.read(home), _held(home)
    texts = {name: path.read_bytes() for name, path in copies.items()}
    wanted = {name: _LINK + place for name, place in links.items()}
    wanted |= {name: hashlib.sha256(text).hexdigest() for name, text in texts.items()}
    wrong, edited = [], []
    for name, content in sorted(held.items() - wanted.items()):
        original = checkout / name
        is_in_the_way = any(str(each) in wanted for each in (name, *Path(name).parents))
        is_harmless = name in (*record.generated, *reuse.GENERATED) or loaded.LEFTOVER.fullmatch(
            name
        )
        if content in record.made.get(name, ()):
            wrong.append(name)
        elif is_in_the_way and original.is_file() and file_sha256(original) == content:
            wrong.append(name)  # the checkout has the edit too
        elif is_in_the_way or not is_harmless:
            edited.append(name)
    _refuse_edits(mirror, checkout, edited, record)

    if lacking := wanted.items() - held.items():
        for name, content in lacking:  # first, in case this run is killed
            record.made.setdefault(name, []).append(content)
        record.save(home)
    for name in wrong:
        _forget_byte_code(mirror / name)
    files.remove_listed((mirror / name for name in wrong), mirror)
    for name, content in lacking:
        if (path := mirror / name).is_dir() and not path.is_symlink():
            files.remove(path)  # it holds only byte code
        path.parent.mkdir(parents=True, exist_ok=True)
        if content.startswith(_LINK):
            path.symlink_to(content.removeprefix(_LINK))
        else:
            files.write(path, texts[name])
            path.chmod(0o555 if copies[name].stat().st_mode & 0o100 else 0o444)
    # Python trusts its byte code while the size and the second of the last change are the same.
    modules = {name: hook.signature(f"{mirror}/{name}") for name in wanted if name.endswith(".py")}
    for name, _ in modules.items() - record.modules.items():
        _forget_byte_code(mirror / name)
    made = {name: [content] for name, content in wanted.items()}
    _Record(made, record.generated, modules).save(home)


def _is_copied(name: str, place: str) -> bool:
    return name.startswith(_COPIED) and Path(place).is_file()


def renew(home: Path, known: State) -> None:
    if not (known.checkout / "vllm").is_dir():
        raise RequestError(
            f"The checkout is no longer at {known.checkout}.", "Run `develop` with its new place."
        )
    (home / hook.STAMP).unlink(missing_ok=True)
    patches = series(known)
    originals = _originals(known, patches)
    changes = steered.changes(home, known, patches, originals)
    links = {name: place for name, place in originals.items() if name not in changes}
    copies = {name: Path(links.pop(name)) for name in list(links) if _is_copied(name, links[name])}
    for name, path in changes.items():
        if path and path.is_symlink():
            links[name] = str(path.readlink())
        elif path:
            copies[name] = path
    built = _below(home / loaded.FOLDER)
    copies = {name: path for name, path in copies.items() if name not in built}
    _arrange(home, known.checkout, links | built, copies)


def fitted(home: Path, known: State) -> CpuPlan:
    """The plan with the tuning that fits the checkout, as of the last `renew`."""
    return source_changes.fitted(known.plan, home / hook.MIRROR)


@contextmanager
def generating(home: Path) -> Iterator[None]:
    """Files that appear in the mirror meanwhile count as CMake's, and not as edits."""
    try:
        yield
    finally:
        record = _Record.read(home)
        names = (name for name, _ in inventory.walk(str(home / hook.MIRROR)))
        record.generated = [name for name in names if name not in record.made]
        record.save(home)


def _set_aside(home: Path, names: list[str]) -> str | None:
    """For files that we cannot tell from the user's. Returns what to say about it."""
    if not names:
        return None
    aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=home))
    for name in names:
        os.renames(home / hook.MIRROR / name, aside / name)
    return f"earlier files of the mirror, with any edit that you made to them, are now in {aside}"


def clear_generated(home: Path) -> str | None:
    """Before CMake runs again, since it may no longer write them."""
    names = set(_Record.read(home).generated).difference(reuse.GENERATED)
    held = (name for name in names if (home / hook.MIRROR / name).exists())
    return _set_aside(home, [name for name in held if not loaded.LEFTOVER.fullmatch(name)])


def take_over(home: Path) -> str | None:
    """Empty a mirror that has no record."""
    mirror = home / hook.MIRROR
    if (home / _RECORD).exists() or not mirror.exists():
        return None
    entries = dict(inventory.walk(str(mirror)))
    said = _set_aside(home, [name for name, each in entries.items() if not each.is_symlink()])
    files.remove_listed((Path(each) for each in entries.values() if each.is_symlink()), mirror)
    return said
