"""What a source of the plugin says that it runs on each chip. Nothing in it is run."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.schema import AscendTarget
from vllm_forge.wheels.manifest import Claims

_MODELS = "docs/source/user_guide/support_matrix/supported_models.md"
_STATUS = {
    "✅": "supported",
    "🔵": "experimental",
    "🟡": "untested",
    "🔴": "unmaintained",
    "❌": "unsupported",
}


def _text(*paths: Path) -> str:
    return "\n".join(
        p.read_text(encoding="utf-8-sig", errors="replace") for p in paths if p.is_file()
    )


def _strings(code: str, constants: Mapping[str, str]) -> tuple[str, ...]:
    """The values of a list of strings and constants. Nothing if it holds anything else."""
    try:
        items = ast.parse(f"[{code}\n]", mode="eval").body.elts  # type: ignore[attr-defined]
        return tuple(
            constants[each.id] if isinstance(each, ast.Name) else str(ast.literal_eval(each))
            for each in items
        )
    except (AttributeError, KeyError, SyntaxError, ValueError):
        return ()


def formats(tree: Path) -> dict[str, tuple[str, ...]]:
    """vLLM's names for them, by kernel folder. A chip with its own code has only that code's."""
    package = tree / "vllm_ascend"
    constants = dict(re.findall(r'(?m)^(\w+) = "([\w-]+)"', _text(package / "utils.py")))
    lists = re.findall(
        r"\bsupported_quantization\b(?:: *list\[str\])? *(\S*)(?: \[([^]]*)\])?",
        _text(package / "platform.py"),
    )
    if len(lists) != 1 or lists[0][0] != "=":  # the code may change the list, so we do not know it
        return {}
    found = {}
    for target in schema.targets().values():
        code = lists[0][1]
        if target.own_code:
            own = _text(*sorted((package / target.own_code).rglob("*.py")))
            code = ",".join(re.findall(r"register_quantization_config\(([^)]+)\)", own))
        found[target.kernel_folder] = _strings(code, constants)
    return {folder: names for folder, names in found.items() if names}


def rows(text: str) -> Iterator[dict[str, str]]:
    """Of every Markdown table whose first column is Model, by the last word of each heading."""
    headings: list[str] = []
    for line in map(str.strip, text.splitlines()):
        cells = [re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", c).strip() for c in line.split("|")[1:]]
        if not line.startswith("|"):
            headings = []
        elif cells[0] == "Model":
            headings = [cell.rpartition(" ")[2] for cell in cells]
        elif (row := dict(zip(headings, cells, strict=False))).get("Support") in _STATUS:
            yield row


def read(tree: Path, target: AscendTarget) -> Claims:
    """A row that names no hardware holds for all chips."""
    own = [
        row
        for row in rows(_text(tree / _MODELS))
        if not row.get("Hardware") or target.name_in_docs.search(row["Hardware"])
    ]
    models = {
        name.strip(): _STATUS[row["Support"]]
        for row in reversed(own)
        for name in row["Model"].split("<br>")
    }
    marks = {row.get("BF16") for row in own if row.get("Hardware")}
    has_bfloat16 = "✅" in marks or ("❌" not in marks and "bfloat16" in target.dtypes)
    return Claims(
        formats=formats(tree).get(target.kernel_folder),
        dtypes=("bfloat16", "float16") if has_bfloat16 else ("float16",),
        models=dict(sorted(models.items())),
    )
