"""Change Python code by its syntax tree. libcst is slow to import, so import this only for work."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import libcst as cst
from libcst import matchers as m

from vllm_forge.sources import code
from vllm_forge.sources.edits import Edit, NotFound

_PREAMBLE = m.SimpleStatementLine(
    [m.Expr(m.SimpleString() | m.ConcatenatedString()) | m.ImportFrom(m.Name("__future__"))]
)
_ONLY_RAISES = m.If(body=m.IndentedBlock([m.SimpleStatementLine([m.Raise()])]))


def rewrite(tree: Path, path: Path, change: Callable[[cst.Module], cst.Module]) -> None:
    name = path.relative_to(tree)
    try:
        path.write_bytes(change(cst.parse_module(path.read_bytes())).bytes)
    except (cst.ParserSyntaxError, SyntaxError, UnicodeDecodeError) as error:
        raise NotFound(f"{name} is not valid Python ({str(error).splitlines()[0]})") from error
    except NotFound as error:
        raise NotFound(f"{name} {error}") from error


def _with_code(body: Sequence[cst.BaseStatement], edit: Edit) -> list[cst.BaseStatement]:
    start = next((n for n, each in enumerate(body) if not m.matches(each, _PREAMBLE)), len(body))
    first, last = (cst.parse_module(text).body for text in (edit.first, edit.last))
    return [*body[:start], *first, *body[start:], *last]


def _spelled_as(expression: str, nodes: Iterable[cst.CSTNode]) -> list[cst.CSTNode]:
    def tokens(text: str) -> code.Tokens:
        return code.tokens(".py", f"({text})")

    wanted, module = tokens(expression), cst.Module([])
    return [node for node in nodes if tokens(module.code_for_node(node)) == wanted]


def _replaced(function: cst.FunctionDef, old: cst.CSTNode, text: str) -> cst.FunctionDef:
    new = cst.parse_expression(f"({text})")
    return cst.ensure_type(function.deep_replace(old, new), cst.FunctionDef)


def _edit_function(function: cst.FunctionDef, edit: Edit) -> cst.FunctionDef:
    if test := edit.remove_refusal:
        tests = (cst.ensure_type(node, cst.If).test for node in m.findall(function, _ONLY_RAISES))
        if not (found := _spelled_as(test, tests)):
            raise NotFound(f"has no refusal in {edit.function} that tests only `{test}`")
        function = _replaced(function, found[0], "False")  # the `if` may have an `else`
    if edit.replace:
        old, new = edit.replace
        kind = type(cst.parse_expression(old))
        found = _spelled_as(old, m.findall(function, m.MatchIfTrue(lambda n: type(n) is kind)))
        if len(found) > 1 or not (found or edit.if_present):
            raise NotFound(f"does not have `{old}` exactly once in {edit.function}")
        function = _replaced(function, found[0], new) if found else function
    if name := edit.remove_parameter:
        kept = [each for each in function.params.params if each.name.value != name]
        if len(kept) == len(function.params.params):
            raise NotFound(f"has no parameter {name} in {edit.function}")
        function = function.with_deep_changes(function.params, params=kept)
    block = function.body
    if isinstance(block, cst.SimpleStatementSuite):  # written on the line of its `def`
        block = cst.IndentedBlock([cst.SimpleStatementLine(block.body)])
    block = cst.ensure_type(block, cst.IndentedBlock)
    return function.with_changes(body=block.with_changes(body=_with_code(block.body, edit)))


def _is_meant(node: cst.ClassDef, names: Sequence[str]) -> bool:
    method = m.FunctionDef(m.Name(names[1]))
    if names[0] == "*":
        return any(m.matches(each, method) for each in node.body.body)
    return node.name.value == names[0]


def _edit_named(body: Sequence[cst.CSTNode], names: Sequence[str], edit: Edit) -> list[cst.CSTNode]:
    """Every definition of the name is edited, since the last one wins."""

    def edited(node: cst.CSTNode) -> cst.CSTNode:
        if isinstance(node, cst.ClassDef) and names[1:] and _is_meant(node, names):
            inner = _edit_named(node.body.body, names[1:], edit)
            return node.with_changes(body=node.body.with_changes(body=inner))
        if isinstance(node, cst.FunctionDef) and [node.name.value] == names:
            return _edit_function(node, edit)
        return node

    changed = [edited(node) for node in body]
    if all(after is before for after, before in zip(changed, body, strict=True)):
        raise NotFound(f"has no function {edit.function}")
    return changed


def _modules(edit: Edit, tree: Path) -> list[Path]:
    stem = tree / edit.module.replace(".", "/")
    if stem.name == "*" and edit.function:
        owner, _, name = edit.function.rpartition(".")
        defined = re.compile(rf"(?m){'' if owner else '^'}def {name}\(".encode())
        if found := [p for p in stem.parent.rglob("*.py") if defined.search(p.read_bytes())]:
            return found
        raise NotFound(f"no module of {edit.module} has a function {edit.function}")
    files = (stem / "__init__.py", stem.with_suffix(".py"))
    if not (found := list(filter(Path.is_file, files))[:1]) and not edit.if_present:
        raise NotFound(f"the source has no module {edit.module}")
    return found


def apply(edit: Edit, tree: Path) -> None:
    def change(module: cst.Module) -> cst.Module:
        if edit.function:
            names = edit.function.split(".")
            return module.with_changes(body=_edit_named(module.body, names, edit))
        return module.with_changes(body=_with_code(module.body, edit), has_trailing_newline=True)

    for path in _modules(edit, tree):
        rewrite(tree, path, change)
