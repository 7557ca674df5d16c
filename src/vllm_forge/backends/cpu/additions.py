"""What the CPU backend adds to vLLM's Python package: the choice of a kernel variant."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from vllm_forge.backends.cpu import recipe
from vllm_forge.errors import BuildError
from vllm_forge.matrix.schema import Target, Variant

_IMPORT_TORCH = re.compile(r"^import torch$", re.MULTILINE)


def variants_json(target: Target, built: Collection[Variant]) -> str:
    fields = {"name", "module", "cpu_flags", "features"}
    rows = [v.model_dump(include=fields) | {"built": v in built} for v in target.variants]
    return json.dumps(rows, indent=2) + "\n"


def ask_the_variant(code: str, probes: Mapping[str, str], name: str) -> str:
    """Make each CPU probe in `code` true only if the loaded variant has that feature too.

    A rule rather than a patch, so that it also covers the probes of a fork or a later release.
    """
    changed = code
    for call, feature in probes.items():
        changed = changed.replace(call, f"({feature!r} in _cpu_variant.FEATURES and {call})")
    if changed == code:
        return code
    changed, found = _IMPORT_TORCH.subn(r"\g<0>\nfrom vllm import _cpu_variant", changed, count=1)
    if not found:
        raise BuildError(
            f"{name} asks torch about the CPU but has no `import torch` line at its top level.",
            "Add that line with a patch, so that the question can go to the kernel variant.",
        )
    return changed


def add_to(tree: Path) -> None:
    probes = recipe.load().probes
    package = tree / "vllm"
    for path in package.rglob("*.py"):
        code = path.read_text(encoding="utf-8", errors="surrogateescape")
        if (changed := ask_the_variant(code, probes, str(path.relative_to(tree)))) != code:
            path.write_text(changed, encoding="utf-8", errors="surrogateescape")
    for path in (recipe.FOLDER / "python").glob("*.py"):
        shutil.copyfile(path, package / path.name)
