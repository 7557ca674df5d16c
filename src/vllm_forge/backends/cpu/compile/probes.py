"""Make vLLM's questions about the CPU go to the loaded kernel variant too.

vLLM asks the CPU what it can do, and assumes that the loaded library can do the same. That is
untrue of a lesser variant on a better CPU. Each question is found by the name of its function.
"""

from __future__ import annotations

import re
from pathlib import Path

import libcst as cst

from vllm_forge.backends.cpu.recipe import Probes
from vllm_forge.sources import syntax
from vllm_forge.sources.edits import NotFound

_IMPORT = cst.parse_statement("from vllm import _cpu_variant")


class _Redirect(cst.CSTTransformer):
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self.found: list[str] = []

    def _redirected(self, node: cst.BaseExpression, owner: str, name: str) -> cst.BaseExpression:
        if (owner, name) == ("cpu", "get_capabilities"):
            call = "_cpu_variant.limited({probe})"
        elif feature := self._probes.feature(owner, name):
            call = f"_cpu_variant.only_with({feature!r}, {{probe}})"
        else:
            return node
        self.found.append(name)
        return cst.parse_expression(call.format(probe=cst.Module([]).code_for_node(node)))

    def leave_Attribute(self, _: cst.Attribute, node: cst.Attribute) -> cst.BaseExpression:
        owner = node.value.attr if isinstance(node.value, cst.Attribute) else node.value
        name = owner.value if isinstance(owner, cst.Name) else ""
        return self._redirected(node, name, node.attr.value)

    def visit_AssignTarget(self, node: cst.AssignTarget) -> bool:
        return False

    def visit_ImportFrom(self, node: cst.ImportFrom) -> bool:
        text = cst.Module([]).code_for_node(node)
        if text.startswith("from torch") and (found := self._probes.mention.search(text)):
            raise NotFound(f"imports {found[0]} by itself, and not as a part of torch.cpu")
        return False


def redirect(tree: Path, probes: Probes) -> None:
    seen: set[str] = set()

    def change(module: cst.Module) -> cst.Module:
        body: list[cst.CSTNode] = []
        redirecting = _Redirect(probes)
        for statement in module.body:
            if probes.mention.search(module.code_for_node(statement)):
                before = len(redirecting.found)
                statement = cst.ensure_type(statement.visit(redirecting), cst.BaseStatement)  # type: ignore[assignment, type-abstract]
                body += [_IMPORT] if redirecting.found and not before else []
            body.append(statement)
        seen.update(redirecting.found)
        return module.with_changes(body=body)

    for path in sorted((tree / "vllm").rglob("*.py")):
        code = path.read_text(encoding="utf-8", errors="replace")
        if hidden := re.search(r"""getattr\(\s*torch\.cpu,\s*["'](_is_\w+|get_capab\w+)""", code):
            raise NotFound(f"{path.relative_to(tree)} reaches {hidden[1]} through getattr")
        if "cpu" in code and probes.mention.search(code):
            syntax.rewrite(tree, path, change)
    if missing := sorted(set(probes.required) - seen):
        raise NotFound(f"no module calls torch.cpu.{missing[0]}")
