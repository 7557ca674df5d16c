"""Make `import vllm` take the mirror of a checkout. `vllm-forge develop` installs this file.

The mirror links to the checkout's files, so an edit shows at once. After any edit, vllm-forge
renews the mirror and checks that the kernels still belong to it. That happens before the import.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # every start of Python reads this file, and `typing` is slow to import
if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

HOME = "vllm-forge/develop"
"""In the environment."""
MIRRORED = ("vllm", "csrc", "cmake")
STATE, STAMP, MIRROR = "develop.json", "checked.json", "source"


def walk(
    folder: str, *, follow: bool = True, trail: tuple[str, ...] = ()
) -> Iterator[os.DirEntry[str]]:
    """The files below a folder, if it exists. `trail` has the places of the links that led here."""
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.name in ("__pycache__", ".git"):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from walk(entry.path, follow=follow, trail=trail)
        elif not (follow and entry.is_symlink() and os.path.isdir(entry)):  # noqa: PTH112
            yield entry
        elif (real := os.path.realpath(entry)) not in trail:
            yield from walk(entry.path, trail=(*trail, real))


def signature(path: "str | os.PathLike[str]") -> str:
    """It differs after any edit. No tool can set a ctime back, as `cp -p` does with an mtime."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def stamp(home: str, folders: Iterable[str], paths: Iterable[str]) -> str:
    """Of the mirror itself, of all that is below `folders`, and of `paths`."""
    import hashlib

    rows = [signature(path) for path in paths]
    rows += [each.path + signature(each) for folder in folders for each in walk(folder)]
    for each in walk(f"{home}/{MIRROR}", follow=False):
        rows.append(each.path + (str(each.inode()) if each.is_symlink() else signature(each)))
    return hashlib.sha256(os.fsencode("\n".join(rows))).hexdigest()


def is_checked(home: str) -> bool:
    """Whether nothing has changed since vllm-forge last found all to be in order."""
    import json

    try:
        with open(f"{home}/{STAMP}", "rb") as file:  # noqa: PTH123
            folders, paths, then = json.load(file)
    except FileNotFoundError:
        return False
    return bool(then == stamp(home, folders, paths))


def _renew(home: str) -> None:
    import json
    import subprocess
    from pathlib import Path

    state = json.loads(Path(home, STATE).read_bytes())
    again = f"Run `{state['command']}`."
    if not Path(state["toolkit"]).exists():
        raise ImportError(f"vllm-forge is no longer at {state['toolkit']}. {again}")
    env = {name: text for name, text in os.environ.items() if not name.startswith(("PY", "LD_PRE"))}
    argv = [state["toolkit"], "-m", "vllm_forge.backends.cpu.develop.check", home]
    done = subprocess.run(argv, env=env, cwd=home, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ImportError(done.stderr.strip() or again)
    if done.stderr:
        print(done.stderr, end="", file=sys.stderr)


class _Finder:
    """It comes before sys.path, which has the checkout itself when pytest runs there."""

    packages: tuple[str, ...] = ()

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in cls.packages:
            return None
        if not is_checked(home := f"{sys.prefix}/{HOME}"):
            _renew(home)
        return PathFinder.find_spec(name, [f"{home}/{MIRROR}"])

    @staticmethod
    def find_distributions(context: "DistributionFinder.Context") -> "Iterable[Distribution]":
        """vLLM reads its platform from its version, and a checkout may have CUDA's egg-info."""
        if context.name != "vllm":
            return ()
        site = os.path.dirname(__file__)  # noqa: PTH120
        return PathFinder.find_distributions(type(context)(name="vllm", path=[site]))


def install(*packages: str) -> None:
    _Finder.packages = packages
    sys.meta_path.insert(0, _Finder)
