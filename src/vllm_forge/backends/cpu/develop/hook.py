"""Make `import vllm` take the mirror of a checkout. `vllm-forge develop` installs this file.

The mirror links to the checkout's files, so an edit shows at once. Only new files, and the few that
vllm-forge changes, need the mirror to be renewed. That happens here, before the import.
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
STATE, STAMP, MIRROR = "develop.json", "mirrored", "source"


def _changes(folder: str) -> Iterator[int]:
    yield os.stat(folder).st_ctime_ns  # noqa: PTH116
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from () if entry.name == "__pycache__" else _changes(entry.path)
            elif entry.is_file():
                yield entry.stat().st_ctime_ns


def stamp(checkout: str) -> str:
    """It differs after any edit. No tool can set a ctime back, as `cp -p` does with an mtime."""
    folders = filter(os.path.isdir, (f"{checkout}/{name}" for name in MIRRORED))
    return str(sum(time for folder in folders for time in _changes(folder)))


def _renew(home: str) -> None:
    import json
    import subprocess
    from pathlib import Path

    state, last = json.loads(Path(home, STATE).read_bytes()), Path(home, STAMP)
    if last.exists() and last.read_text(encoding="ascii") == stamp(state["checkout"]):
        return
    again = f"Run `vllm-forge develop --source DIR --prefix {sys.prefix}` again."
    if not Path(state["toolkit"]).exists():
        raise ImportError(f"vllm-forge is no longer at {state['toolkit']}. {again}")
    env = {name: text for name, text in os.environ.items() if not name.startswith(("PY", "LD_PRE"))}
    argv = [state["toolkit"], "-m", "vllm_forge.backends.cpu.develop.mirror", home]
    done = subprocess.run(argv, env=env, cwd=home, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ImportError(done.stderr.strip() or again)


class _Finder:
    """It comes before sys.path, which has the checkout itself when pytest runs there."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "vllm":
            return None
        _renew(home := f"{sys.prefix}/{HOME}")
        return PathFinder.find_spec(name, [f"{home}/{MIRROR}"])

    @staticmethod
    def find_distributions(context: "DistributionFinder.Context") -> "Iterable[Distribution]":
        """vLLM reads its platform from its version, and a checkout may have CUDA's egg-info."""
        if context.name != "vllm":
            return ()
        site = os.path.dirname(__file__)  # noqa: PTH120
        return PathFinder.find_distributions(type(context)(name="vllm", path=[site]))


def install() -> None:
    sys.meta_path.insert(0, _Finder)
