"""develop.json: all that is needed to renew the mirror and to compile, without planning again."""

from __future__ import annotations

import fnmatch
import shlex
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from vllm_forge.backends.cpu import plan, schema
from vllm_forge.backends.cpu.develop import hook
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.backends.cpu.request import CpuRequest
from vllm_forge.backends.cpu.schema import CpuRelease
from vllm_forge.backends.upstream import Extension
from vllm_forge.matrix import options
from vllm_forge.matrix.schema import Data
from vllm_forge.settings import FLAGS, Settings, flag
from vllm_forge.sources import tree
from vllm_forge.store import files
from vllm_forge.store.digest import file_sha256
from vllm_forge.wheels.manifest import OneDnn

DESCRIBING = (
    "setup.py",
    "setup.cfg",
    "pyproject.toml",
    "PKG-INFO",
    ".git_archival.txt",
    "requirements/*.txt",
)
"""An edit to one of these can change vLLM's dependencies, commands, extensions or release."""


def describing(checkout: Path, patches: tuple[Path, ...]) -> dict[str, str]:
    """The hash of each such file, and of each patch that changes one."""
    paths = [path for pattern in DESCRIBING for path in sorted(checkout.glob(pattern))]
    for path in options.patch_files(patches):
        (patch,) = tree.series([path], ())
        if any(fnmatch.filter(patch.paths, pattern) for pattern in DESCRIBING):
            paths.append(path)
    return {str(path): file_sha256(path) for path in paths if path.is_file()}


def command(settings: Settings) -> str:
    """With every option, from wherever it came, so that it does the same in any folder."""
    words = ["vllm-forge", "develop"]
    for name, each in FLAGS.items():
        value = getattr(settings, name)
        if "develop" in each.tasks.split() and value != Settings.model_fields[name].default:
            for one in value if isinstance(value, tuple) else [value]:
                words += [flag(name)] if one is True else [flag(name), str(one)]
    return shlex.join(words)


class State(Data):
    schema_version: Literal[1] = 1
    key: str
    """A hash of all that the environment was made from."""
    toolkit: Path
    """The Python that has vllm-forge."""
    checkout: Path
    target: str
    release: CpuRelease
    variants: tuple[str, ...]
    python: str
    onednn: OneDnn
    is_tuned: bool
    python_headers: Path
    tools: Path
    deps: dict[str, Path]
    packages: tuple[str, ...]
    """The top-level packages and modules that setup.py ships."""
    libraries: tuple[str, ...]
    """Those that setup.py ships as they are in the checkout."""
    extensions: tuple[Extension, ...]
    defines: dict[str, str]
    described: dict[str, str]
    """What `describing` gave when the environment was made."""
    patches: tuple[Path, ...]
    """The user's, as files or as folders of them."""
    command: str
    """The one that brings this environment up to date."""
    broken_tuning: dict[str, str] = {}
    """The additions that did not compile, each with the reason."""

    @property
    def plan(self) -> CpuPlan:
        target = schema.targets()[self.target]
        request = CpuRequest(
            target=target,
            platform=target.platform,
            release=self.release,
            vllm=None,
            source=str(self.checkout),
            variants=tuple(each for each in target.variants if each.name in self.variants),
            onednn=self.onednn,
            deps={},
            patches=(),
            local_version="develop",
            build_number=None,
        )
        made = plan.make(request, self.python, self.onednn, is_tuned=self.is_tuned)
        return made.without(self.broken_tuning)

    def save(self, home: Path) -> None:
        files.write(home / hook.STATE, self.model_dump_json(indent=2))


def read(home: Path) -> State | None:
    """None also for one that cannot be read, since `develop` can work all of it out again."""
    try:
        return State.model_validate_json((home / hook.STATE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None
