"""Divide the kernels into compile steps of about the same length, from the source alone.

Every file instantiates torch's templates anew, which is most of the time of a small one. So small
files are compiled together, in a batch. Attention is far too long for one step, and is split.
Another very long file is compiled in two halves, each with some of its functions.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from vllm_forge.backends.cpu import cxx

ATTENTION = "csrc/cpu/cpu_attn.cpp"
COMPILED_WHOLE = "{} did not compile in parts, so it is compiled whole"
_KERNELS = "csrc/cpu"
_BATCH_SECONDS = 14
_LONG_SECONDS = 16
_THROWS = "TORCH_CHECK(false"
_DISPATCH = "CPU_ATTN_DISPATCH(HEAD_DIM, ISA_TYPE, KV_CACHE_IDX, ...)"


@dataclass(frozen=True)
class Steps:
    files: tuple[tuple[str, ...], ...]
    """Those of each step, the longest step first."""
    splits_attention: bool
    amx_needs_bfloat16: bool = False
    halved: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    """The functions of each file that is compiled in halves, and whether the file calls them."""
    has_all_operators: bool = False
    """Otherwise torch's headers declare only those that the source names."""

    def apart(self, alone: Collection[str]) -> Steps:
        """With each of these files in a step of its own."""
        steps: list[tuple[str, ...]] = []
        for step in self.files:
            steps += [tuple(f for f in step if f not in alone), *((f,) for f in step if f in alone)]
        return replace(self, files=tuple(filter(None, steps)))

    def without(self, failed: Collection[str]) -> Steps:
        """`failed` has the first file of each batch that does not compile, or a file in parts."""
        alone = [name for step in self.files if step[0] in failed for name in step]
        splits = self.splits_attention and ATTENTION not in failed
        halved = {name: functions for name, functions in self.halved.items() if name not in failed}
        return replace(self.apart(alone), splits_attention=splits, halved=halved)


@dataclass(frozen=True)
class _File:
    name: str
    own: cxx.Outline
    headers: tuple[cxx.Outline, ...]

    @cached_property
    def seconds(self) -> float:
        """A rough guess. Each `case` of a number and each dispatch tends to be a kernel more."""
        kernels = re.findall(r"\bcase \w*\d\w*:|DISPATCH\w*\(", self.own.code)
        return (len(re.findall(r"\w+", self.own.code)) / 2000) ** 2 + len(kernels) / 4

    def disturbs(self, other: _File) -> bool:
        """Whether `other` could mean something else after this file, or fail to compile."""
        macros = frozenset[str]().union(*(header.macros for header in self.headers))
        macros = macros.difference(*(header.macros for header in other.headers)) | self.own.macros
        declared = self.own.declared.difference(*(header.macros for header in self.headers))
        return not (
            other.own.words.isdisjoint(macros | declared)
            and all(header.words.isdisjoint(macros) for header in other.headers)
            and all(h.declared.isdisjoint(declared) for h in other.headers if h not in self.headers)
        )


def _read(source: Path) -> list[_File]:
    reader = cxx.Reader(source / "csrc")
    paths = {str(path.relative_to(source)): path for path in (source / _KERNELS).rglob("*.cpp")}
    return [
        _File(name, reader.outline(path), tuple(map(reader.outline, reader.headers(path))))
        for name, path in sorted(paths.items())
        if path.is_file() and re.fullmatch(r"[\w/.-]+", name, re.ASCII)  # for CMake's lists
    ]


def _seconds(step: Iterable[_File]) -> float:
    return sum(file.seconds for file in step)


def _can_be_batched(file: _File) -> bool:
    return file.name != ATTENTION and file.seconds <= _BATCH_SECONDS / 2 and file.own.is_contained


def _halves(file: _File) -> dict[str, bool]:
    """Empty for a file that stays whole. Each half would have its own copy of a variable."""
    own = file.own
    is_called = {name: len(re.findall(rf"\b{name}\s*\(", own.code)) > 1 for name in own.functions}
    can_be_halved = (
        list(is_called.values()).count(False) > 1
        and not own.has_state
        and all(header.words.isdisjoint(is_called) for header in file.headers)
    )
    return is_called if file.seconds > _LONG_SECONDS and can_be_halved else {}


def _joins(file: _File, batch: list[_File]) -> bool:
    """Only files of one folder, since each folder sets up torch's headers in its own way."""
    return (
        Path(file.name).parent == Path(batch[0].name).parent
        and _seconds([*batch, file]) <= _BATCH_SECONDS
        and not any(file.disturbs(other) or other.disturbs(file) for other in batch)
    )


def splits_attention(source: Path) -> bool:
    """Whether recipes/cpu/include/forge/attention_*.h see all that this file would have used."""
    paths = (source / ATTENTION, source / _KERNELS / "generate_cpu_attn_dispatch.py")
    if not all(map(Path.is_file, paths)):
        return False
    text, generator = (path.read_text(encoding="utf-8-sig", errors="replace") for path in paths)
    found = cxx.Outline(text)
    return (
        _DISPATCH in generator
        and found.includes == ("cpu_attn_dispatch_generated.h",)
        and re.findall(r"AttentionMainLoop\S*", found.code) == ["AttentionMainLoop<attn_impl>"]
        and found.is_contained
        and not found.macros
        and found.words.isdisjoint({"template", "namespace"})
    )


def amx_needs_bfloat16(source: Path) -> bool:
    """Whether AMX's attention can only throw for other types. vLLM compiles it for them too."""
    path = source / _KERNELS / "cpu_attn_amx.hpp"
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    code = cxx.Outline(text).code
    general = dict(re.findall(r"(?ms)^class (TileGemm\w+) \{(.*?)^\};", code))
    used = set(re.findall(r"\battention<\s*(\w+)<?\s*(\w*)", code))
    return (
        bool(general)
        and used == {(tile, "q_buffer_t") for tile in general}
        and all(
            set(re.findall(r"\)\s*\{\s*([^,;]*)", body)) == {_THROWS} for body in general.values()
        )
        and set(re.findall(r"class TileGemm\w+<\s*([\w:]+)", code)) == {"c10::BFloat16"}
        and re.findall(r"using q_buffer_t = (.*);", code) == ["scalar_t"]
    )


def derive(source: Path) -> Steps:
    batches: list[list[_File]] = []
    alone: list[list[_File]] = []
    for file in _read(source):
        if not _can_be_batched(file):
            alone.append([file])
        elif batch := next((each for each in batches if _joins(file, each)), None):
            batch.append(file)
        else:
            batches.append([file])
    # The guess is too low for the files that are alone, rather than too high.
    steps = sorted(alone, key=_seconds, reverse=True) + sorted(batches, key=_seconds, reverse=True)
    names = tuple(tuple(file.name for file in step) for step in steps)
    halved = {file.name: functions for (file,) in alone if (functions := _halves(file))}
    return Steps(names, splits_attention(source), amx_needs_bfloat16(source), halved)
