"""The `upstream` level: vLLM's own CPU tests, held against the failures that we expect."""

from __future__ import annotations

import json
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.checks import abilities
from vllm_forge.backends.cpu.schema import Variant
from vllm_forge.context import Context, explain
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile
from vllm_forge.smoke import levels
from vllm_forge.smoke.sandbox import TIMEOUT, Sandbox, fork_count
from vllm_forge.wheels.checks import Check

FILE_START = "test_"
"""A word of --cases that starts like this names files of upstream's tests."""
_SCRIPT = Path(__file__).with_name("scripts") / "check_upstream.py"
_SECONDS = 600
"""For one test."""
_NAMED = 5
"""The most tests that a check's reason names. The log has them all."""


class _Known(Data):
    tests: str
    variants: tuple[str, ...] = ("*",)
    cause: str

    def is_for(self, variant: str) -> bool:
        return any(fnmatchcase(variant, each) for each in self.variants)


class Expected(_Known):
    error: str
    always: bool = True


class Slow(_Known):
    takes_hours: bool = False


class Tests(DataFile):
    """upstream.toml, which explains the fields."""

    jobs: tuple[str, ...]
    from_jobs: str
    always: tuple[str, ...]
    sample: int
    emulated: tuple[str, ...]
    emulated_sample: int
    expected: tuple[Expected, ...]
    slow: tuple[Slow, ...]


@cache
def tests() -> Tests:
    return catalog.read(abilities.FOLDER / "upstream.toml", Tests)


def files(source: Path) -> list[str]:
    """The test files that this source's own CPU jobs name, and the ones that we add."""
    jobs = (path for pattern in tests().jobs for path in source.glob(pattern))
    text = "\n".join(path.read_text(encoding="utf-8", errors="replace") for path in jobs)
    named = re.findall(tests().from_jobs, re.sub(r"(?m)^\s*#.*", "", text))
    found = [source / name for name in named]
    found += [path for pattern in tests().always for path in source.glob(pattern)]
    return sorted({str(path.relative_to(source)) for path in found if path.is_file()})


def groups(ctx: Context, variant: Variant, emulated: bool) -> dict[str, Sequence[str]]:
    """Each check, with the patterns of its files.

    A check's name says what it covers, so a pass of a few tests never replaces a wider failure.
    """
    name = f"upstream.{variant.name}.{'all' if ctx.settings.all_tests else 'sample'}"
    if ctx.settings.cases:
        own = (each for each in ctx.settings.case_patterns if each.startswith(FILE_START))
        return {f"{name}.{pattern}": [pattern] for pattern in own}
    return {f"{name}.emulated": tests().emulated} if emulated else {name: ["*"]}


def _listed(label: str, found: Sequence[str]) -> str:
    more = f", and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    return f"; {len(found)} {label}: {' | '.join(found[:_NAMED])}{more}" if found else ""


def judge(ctx: Context, name: str, variant: str, results: Sequence[Mapping[str, Any]]) -> Check:
    """`results` has the script's record of each file."""
    counts: Counter[str] = Counter()
    failures, passes = [], []
    expected = [row for row in tests().expected if row.is_for(variant)]
    for test, ran in (item for file in results for item in file["tests"].items()):
        rows, outcome = [row for row in expected if re.search(row.tests, test)], ran["outcome"]
        if outcome == "failed":
            known = next((row for row in rows if re.search(row.error, ran["error"])), None)
            if known:
                outcome = "expected"
                ctx.log.write(f"expected failure: {test}: {known.cause}")
            else:
                failures.append(f"{test}: {ran['error'][:200]}")
                ctx.log.write(f"unexpected failure: {test}: {ran['error']}")
        elif outcome == "passed" and any(row.always for row in rows):
            passes.append(test)
            ctx.log.write(f"unexpected pass: {test}")
        counts[outcome] += 1
    collected = sum(max(file["collected"], len(file["tests"])) for file in results)
    reason = (
        f"of {counts.total()} tests out of {collected}, {counts['passed']} passed, "
        f"{counts['skipped']} were skipped and {counts['expected']} failed as expected"
    )
    reason += _listed("failed unexpectedly", failures) + _listed("passed unexpectedly", passes)
    if failures:
        return Check(name=name, status="failed", reason=reason)
    return Check(name=name, status="passed" if counts["passed"] else "not_run", reason=reason)


def check(box: Sandbox, variant: Variant) -> list[Check]:
    ctx, source, emulated = box.ctx, box.shared.source, bool(box.shared.emulator)
    tools = box.shared.test_tools
    assert source is not None and tools is not None
    every = files(source)
    own = {
        name: [f for f in every if any(fnmatchcase(Path(f).stem, each) for each in patterns)]
        for name, patterns in groups(ctx, variant, emulated).items()
    }
    if not (wanted := sorted({file for some in own.values() for file in some})):
        return levels.not_run(list(own), "the source has no such CPU tests")
    # A copy, since beside the source they would import its `vllm` and not the wheel's.
    folder, out = box.home / "upstream", box.home / "upstream.json"
    if not folder.exists():
        shutil.copytree(source / "tests", folder / "tests", ignore_dangling_symlinks=True)
        shutil.copy(source / "pyproject.toml", folder)
    size = tests().emulated_sample if emulated else tests().sample
    slow = [row for row in tests().slow if row.is_for(variant.name)]
    child = box.run(
        _SCRIPT,
        {"PYTHONPATH": str(tools.site_packages)},  # no other check may find these packages
        cwd=folder,
        timeout=None,  # each test has its own
        files=wanted,
        sample=None if ctx.settings.all_tests else size,
        left_out=[row.tests for row in slow if row.takes_hours or not ctx.settings.all_tests],
        denied_probes=recipe.load().probes.denied(variant.features),
        workers=fork_count(),
        seconds=TIMEOUT if emulated else _SECONDS,
        out=out,
    )
    if not child.ok:
        return [Check(name=name, status="failed", reason=explain(child)) for name in own]
    results = json.loads(out.read_bytes())
    return [
        judge(ctx, name, variant.name, [results[file] for file in some])
        if some
        else Check(name=name, status="not_run", reason="the source has no such CPU tests")
        for name, some in own.items()
    ]
