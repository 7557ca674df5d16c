"""Which of the files in a user's source belong to it, and which only lie there."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vllm_forge.errors import RequestError
from vllm_forge.matrix.schema import Data
from vllm_forge.sources import git
from vllm_forge.sources.ignores import Ignores, Rules
from vllm_forge.sources.names import readable

RECORD = ".vllm-forge-source.json"
_LITTER = (
    *(".env", ".env.*", ".netrc", "nohup.out", "core.[0-9]*", ".DS_Store", "._*"),
    *("*.orig", "*.rej", "*.bak", "*~", ".*.sw?", "\\#*#"),
)
_BY_PRODUCTS = (
    *("/build/", "/dist/", "/.deps/", "/.venv/", "/venv/", "/csrc/build/", "*.egg-info/"),
    *("/vllm/vllm-rs", "/vllm/_rust_*.so", "/vllm/libs/libtcmalloc*"),
    *("/vllm_ascend/_cann_ops_custom/vendors/", "/vllm_ascend/**/libvllm_ascend_kernels.so"),
)
_NO_PACKAGES = ("benchmarks", "docs", "examples", "tests", "tools")
_CODE = (".py", ".c", ".cc", ".cpp", ".h", ".hpp", ".inc", ".cmake", "CMakeLists.txt")
_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_KERNELS = re.compile(r"\w*_C(_\w+)?")
"""What upstream calls its extension modules, in this release or in another."""
_HIPIFIED = "*_hip*"
"""Upstream's rule for generated C++, which also matches modules that it tracks."""


class Record(Data):
    """What git or a release's list of files told us, for a copy that has neither."""

    files: tuple[str, ...] = ()
    """They belong to the source, whatever its rules say."""
    untracked: tuple[str, ...] = ()
    """Data files of a package that setup.py ships only if `package_data` names them."""
    withheld: tuple[str, ...] = ()
    """Ignored files of a package, which the copy lacks although `package_data` may name them."""

    @classmethod
    def of(cls, top: Path) -> Record:
        try:
            return cls.model_validate(json.loads((top / RECORD).read_bytes()))
        except FileNotFoundError:
            return cls()
        except ValueError as error:
            raise RequestError(
                f"{readable(top / RECORD)} is damaged.", "Make the bundle or the context again."
            ) from error

    @property
    def text(self) -> str:
        return json.dumps(self.model_dump(), indent=1)


def _is_general(rule: str, name: str) -> bool:
    """A rule that names neither the place nor the file may match it by accident."""
    pattern = rule.removeprefix("**/").removesuffix("/**").rstrip("/")
    return "/" not in pattern and pattern != name.rpartition("/")[2]


def _released_files(top: Path) -> set[str]:
    """An unpacked release lists what git tracked when it was made."""
    lists = top.glob("*.egg-info/SOURCES.txt") if (top / "PKG-INFO").is_file() else ()
    return {name for path in lists for name in os.fsdecode(path.read_bytes()).splitlines()}


def _folders(names: Iterable[str]) -> set[str]:
    return {name[: cut.start()] for name in names for cut in re.finditer("/", name)}


@dataclass
class Selection:
    """A `Walk` asks it about each name, and then for the ignored files that the source needs."""

    top: Path
    is_project: bool = True
    """vLLM or its plugin, as opposed to a library."""
    is_checkout: bool = False

    ignored: dict[str, str] = field(default_factory=dict, init=False)
    """Each file that is left out, and each folder with a slash, with the rule that says so."""
    _doubtful: dict[str, str] = field(default_factory=dict, init=False)
    """Ignored folders that are searched all the same, with their rules."""

    def __post_init__(self) -> None:
        self.top = self.top.resolve()
        self._rules, self._record = Ignores(self.top), Record.of(self.top)
        self._leftovers = Rules(_LITTER + _BY_PRODUCTS * self.is_project)
        self._tracked, self._released = set(self._record.files), set[str]()
        self._git_ignores, self._needed = set[str](), set[str]()
        if self.is_checkout:
            self._tracked = set(git.tracked_files(self.top))
            self._git_ignores = {name.rstrip("/") for name in git.ignored_files(self.top)}
        elif not self._tracked:
            self._released = _released_files(self.top)
        self._above_tracked = _folders({*self._tracked, *self._rules.submodules})
        self._above_released = _folders(self._released)

    @cached_property
    def _packages(self) -> tuple[str, ...]:
        names = (path.parent.name for path in self.top.glob("*/__init__.py"))
        return tuple(f"{name}/" for name in names if self.is_project and name not in _NO_PACKAGES)

    def _rule(self, name: str, is_folder: bool) -> str | None:
        """Why the name is left out. A rule that is not in a .gitignore is given as its place."""
        own, place = self._rules.last(name, is_folder) or "", f"/{name}"
        is_wanted = own.startswith("!")
        if self._leftovers.last(name, is_folder) and not (is_wanted and "*" not in own):
            return place
        if inherited := self._doubtful.get(name.rpartition("/")[0]):
            return inherited
        if own:
            return None if is_wanted else own
        # git also lists a folder for which it has no rule, if it ignores all that is in it.
        if name in self._git_ignores or (
            name.startswith(self._packages) and self._git_ignores & _folders([name])
        ):
            return None if is_folder and name.startswith(self._packages) else place
        return "*.so" if self.is_project and name.endswith(".so") and not is_folder else None

    def takes(self, name: str, real: str, is_folder: bool) -> bool:
        """`real` is the name without the links that lead to it."""
        if name == RECORD:
            return False
        if name in self._tracked or real in self._tracked or name in self._rules.submodules:
            return True
        if name in self._released and not self._leftovers.last(name, is_folder):
            return True
        if not (rule := self._rule(name, is_folder)):
            return True
        if is_folder:
            is_leftover = self._leftovers.last(name, is_folder)
            is_code = name.startswith((*self._packages, "csrc/", "cmake/")) or not self.is_project
            if {name, real} & self._above_tracked or (
                not is_leftover
                and (name in self._above_released or (is_code and self._may_hold_code(name, rule)))
            ):
                self._doubtful[name] = rule
                return True
        self.ignored[name + "/" * is_folder] = rule
        return False

    def _may_hold_code(self, folder: str, rule: str) -> bool:
        path = self.top / folder
        is_other = path.is_symlink() or os.path.lexists(path / "CMakeCache.txt")
        return _is_general(rule, "") and "/." not in f"/{folder}" and not is_other

    def _words(self, names: Iterable[str], endings: tuple[str, ...]) -> set[bytes]:
        texts = ((self.top / name).read_bytes() for name in names if name.endswith(endings))
        return {word for text in texts for word in re.findall(rb"\w+", text)}

    def _libraries(self, doubted: Iterable[str], files: Collection[str]) -> list[str]:
        """Those that no build of this source made. setup.py decides if a wheel holds them."""
        found = [name for name in doubted if _LIBRARY.fullmatch(name)]
        in_cmake = self._words(files, (".cmake", "CMakeLists.txt")) if found else set()

        def is_needed(name: str) -> bool:
            stem = Path(name).name.partition(".")[0]
            is_named = os.fsencode(stem) in in_cmake
            if not name.startswith(self._packages):
                return is_named and stem.startswith("lib")  # something links it
            return stem.startswith("lib") or not (is_named or _KERNELS.fullmatch(stem))

        return list(filter(is_needed, found))

    def _code(self, doubted: Iterable[str], files: Collection[str]) -> list[str]:
        """What the rest of the source imports or includes, as far as its name tells."""
        places = self._packages
        left = {name for name in doubted if name.endswith(".py") and name.startswith(places)}
        if not self.is_checkout:
            left |= {name for name in doubted if name.endswith(_CODE[1:])}
        found: list[str] = []
        for is_python in (True, False):
            asked, new = {name for name in left if name.endswith(".py") == is_python}, files
            if is_python:
                new = [name for name in files if name.startswith(places)]
            while asked and new:
                words = self._words(new, _CODE[:1] if is_python else _CODE[1:])
                new = {name for name in asked if os.fsencode(self._called(name)) in words}
                asked -= new
                found += new
        return found

    @staticmethod
    def _called(name: str) -> str:
        path = Path(name)
        called = path.parent.name if path.stem in ("__init__", "CMakeLists") else path.stem
        return re.split(r"\W", called)[-1]

    def needed(self, files: Collection[str], shown: str) -> list[str]:
        """The ignored files that are taken beside `files`."""
        doubted = self._doubted()
        code = set(self._code(doubted, files))
        if self.is_checkout and code:
            names = [readable(name) for name in sorted(code)]
            raise RequestError(
                f"In {shown}, git ignores {', '.join(names)}, which other modules use. "
                f"The rule is `{self.ignored[min(code)]}`.",
                f"Run `git add --force {shlex.join(names)}` there.",
            )
        if not self.is_checkout:
            code |= {n for n in doubted if n.endswith(".py") and self.ignored[n] == _HIPIFIED}
        self._needed = code.union(self._libraries(doubted, files))
        for name in self._needed:
            del self.ignored[name]
        return sorted(self._needed)

    def _doubted(self) -> list[str]:
        names = (name for name, rule in self.ignored.items() if _is_general(rule, name))
        return [name for name in names if (self.top / name).is_file()]

    def record(self, files: Collection[str], links: Collection[str]) -> Record:
        """`links` are those to folders, behind which git lists nothing."""
        if self._record.files:
            return self._record.model_copy(update={"files": ()})
        known = self._tracked if self.is_checkout else self._released
        behind = tuple(f"{name}/" for name in links)

        def is_untracked(name: str) -> bool:
            if known:
                return name not in known and not name.startswith(behind)
            return name in self._needed or bool(re.search(r"/\.(?!git)", name))

        data = (n for n in files if n.startswith(self._packages) and not n.endswith(".py"))
        withheld = (name for name in self._doubted() if name.startswith(self._packages))
        return Record(
            untracked=tuple(filter(is_untracked, data)),
            withheld=tuple(n for n in withheld if not n.endswith((".py", ".pyc"))),
        )
