"""Copies of torch's two lists of all operators, with only those that the kernels may call.

Each list includes over a thousand headers, and the kernels call a few dozen operators.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from vllm_forge.store.digest import tree_files

_LISTS = ("ATen/Functions.h", "ATen/NativeFunctions.h")
_LEFT_OUT = "left_out.txt"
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


def _shortened(include: Path, name: str, called: set[str]) -> tuple[str, set[str]]:
    """The list's new text, and the names that it has lost."""
    text = _read(include / name)
    wanted, lost = called | _called(text), set[str]()

    def keep_if_called(entry: re.Match[str]) -> str:
        names = (entry[2], *_DECLARED.findall(_read(include / entry[1])))
        if not wanted.isdisjoint(names):
            return entry[0]
        lost.update(names)
        return ""

    return _ENTRY.sub(keep_if_called, text), lost


def write(trees: Iterable[Path], include: Path, out: Path, whole: bool = False) -> None:
    """`include` is torch's. No list is written with `whole`, or if `trees` need them whole."""
    files = (
        tree / name
        for tree in trees
        for name in tree_files(tree)
        if name.endswith(_CXX) and not name.startswith("vllm/")  # compiled while vLLM runs
    )
    code = "\n".join(map(_read, files))
    lists = () if whole or _FRONT_END.search(code) else _LISTS
    called, lost = _called(code), set[str]()
    for name in (name for name in lists if (include / name).exists()):
        text, names = _shortened(include, name, called)
        lost |= names
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(text, encoding="utf-8")
    (out / _LEFT_OUT).write_text("\n".join(sorted(lost)), encoding="utf-8")


def left_out(folder: Path) -> list[str]:
    """The operators that the lists in `folder` no longer declare."""
    return _read(folder / _LEFT_OUT).split()
