"""The compile steps that are proven for a source. Every other file is compiled as upstream does.

Each file instantiates torch's templates anew, so small files are compiled together, in a batch.
Attention is far too long for one step, and is split. Both can change what C++ means, and so can a
precompiled header. build_matrix/seen/record.py checks them for each release.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

from vllm_forge.backends.cpu.compile.seen import Seen
from vllm_forge.matrix.schema import Data
from vllm_forge.sources import fingerprints

ATTENTION = "csrc/cpu/cpu_attn.cpp"
_GENERATED, _GENERATOR = "cpu_attn_dispatch_generated.h", "csrc/cpu/generate_cpu_attn_dispatch.py"
_BUILD_FILES = ("CMakeLists.txt", "cmake/cpu_extension.cmake", "cmake/utils.cmake")
"""They decide the macros and the folders of headers."""
_INCLUDE = re.compile(r'#\s*include\s*([<"])([^">\n]+)')
_STANDARD = re.compile(r"# include < \w+ >")


class Steps(Data):
    files: tuple[tuple[str, ...], ...] = ()
    """Those of each step, the longest step first."""
    splits_attention: bool = False
    precompiled: tuple[str, ...] = ()
    """The files that get torch's precompiled header."""


class Kernels:
    """The C++ files of a source."""

    def __init__(self, source: Path) -> None:
        self._reader = fingerprints.Reader(source)
        self.sources = self._reader.files(["csrc/cpu/**/*.cpp"])
        self._included = cache(self._find_included)
        self._whole = cache(lambda file: fingerprints.of(self._reader.tokens(file)))
        self._opening = cache(self._find_opening)

    @cached_property
    def _all(self) -> list[str]:
        return self._reader.files(["csrc/**/*"])

    def _find_included(self, file: str) -> list[str]:
        """If a header is not beside the file, each one with its name counts."""
        found = []
        for quote, name in _INCLUDE.findall(self._reader.text(file)):
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(file), name))
            if name.endswith(_GENERATED):
                found += self._reader.files([_GENERATOR])
            elif quote == '"' and beside in self._all:
                found.append(beside)
            else:
                ending = "/" + name.rpartition("../")[2]
                found += [each for each in self._all if each.endswith(ending)]
        return found

    def _with_headers(self, files: Iterable[str]) -> list[str]:
        found = list(files)
        for file in found:  # it grows
            found += [each for each in dict.fromkeys(self._included(file)) if each not in found]
        return found

    def fingerprint(self, files: Iterable[str]) -> str:
        read = self._with_headers(file for file in files if file in self.sources)
        read += self._reader.files(_BUILD_FILES)
        return fingerprints.of({file: self._whole(file) for file in read})

    def _find_opening(self, file: str) -> list[str]:
        tokens = [each for each in self._reader.tokens(file) if not _STANDARD.fullmatch(each)]
        includes = [place for place, each in enumerate(tokens) if each.startswith("# include")]
        return tokens[: includes[-1] + 1] if includes else [t for t in tokens if t[0] == "#"]

    def opening(self, file: str) -> str:
        """Of what it and its headers say up to their last #include, which torch's may depend on."""
        headers = (each for each in self._with_headers([file]) if each != _GENERATOR)
        return fingerprints.of([self._opening(each) for each in headers])


def proven(source: Path, seen: Seen) -> Steps:
    kernels, files, splits = Kernels(source), list[tuple[str, ...]](), False
    for step in seen.steps:
        is_same = step.fingerprint and step.fingerprint == kernels.fingerprint(step.files)
        files += [step.files] if is_same else [(file,) for file in step.files]
        splits |= bool(is_same) and step.files == (ATTENTION,)
    plain = (file for file in kernels.sources if re.fullmatch(r"[\w/.-]+", file, re.ASCII))
    precompiled = tuple(file for file in plain if kernels.opening(file) in seen.openings)
    return Steps(files=tuple(files), splits_attention=splits, precompiled=precompiled)
