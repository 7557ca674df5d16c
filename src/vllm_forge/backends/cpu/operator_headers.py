"""Copies of torch's two lists of all operators, with only those that the kernels may call.

Each list includes over a thousand headers, and the kernels call a few dozen operators.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from vllm_forge.store.digest import tree_files

_LISTS = ("ATen/Functions.h", "ATen/NativeFunctions.h")
_CXX = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl", ".ipp", ".tpp")
_ENTRY = re.compile(r"(?m)^#include <(ATen/ops/(\w+)\.h)>\n")
_DECLARED = re.compile(r"(?m)^(?:inline|TORCH_API)\b.*? (\w+)\(")
_CALLED = re.compile(r"\b(?:at|torch|native|_ops)::(?=(\w+))|(?<![\w.])(?<!->)(\w+)\s*\(")
_FRONT_END = re.compile(
    r"#\s*include\s*[<\"]torch/"
    r"(?!(?:all|types|library|version)\.h|headeronly/|csrc/stable/|csrc/inductor/aoti_torch/c/)"
)
"""Any other header of torch's may call any operator."""


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _called(text: str) -> set[str]:
    return {qualified or plain for qualified, plain in _CALLED.findall(text)}


def _shortened(include: Path, name: str, called: set[str]) -> str:
    text = _read(include / name)
    wanted = called | _called(text)

    def keep_if_called(entry: re.Match[str]) -> str:
        names = (entry[2], *_DECLARED.findall(_read(include / entry[1])))
        return "" if wanted.isdisjoint(names) else entry[0]

    return _ENTRY.sub(keep_if_called, text)


def write(trees: Iterable[Path], include: Path, out: Path) -> None:
    """`include` is torch's. Nothing is written if the C++ in `trees` needs the whole lists."""
    files = (
        tree / name
        for tree in trees
        for name in tree_files(tree)
        if name.endswith(_CXX) and not name.startswith("vllm/")  # compiled while vLLM runs
    )
    code = "\n".join(map(_read, files))
    if _FRONT_END.search(code):
        return
    called = _called(code)
    for name in (name for name in _LISTS if (include / name).exists()):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(_shortened(include, name, called), encoding="utf-8")
