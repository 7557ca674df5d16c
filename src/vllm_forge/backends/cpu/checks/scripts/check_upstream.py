"""Run vLLM's own test files, each in a fork, and write what became of every test."""

import gc
import hashlib
import importlib
import itertools
import json
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from forge_forks import Ending, Send, run_all
from forge_report import arguments

_SHARED = ("vllm.entrypoints.llm", "vllm._custom_ops", "tests.models.utils", "tests.utils")


def _sample(items: Sequence[Any], size: int) -> list[Any]:
    """The same on every run. It has every test function, and is then filled evenly to `size`."""
    functions = defaultdict(list)
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        functions[item.nodeid.partition("[")[0]].append(item)
    in_turns = [
        each for turn in itertools.zip_longest(*functions.values()) for each in turn if each
    ]
    chosen = set(in_turns[: max(size, len(functions))])
    return [item for item in items if item in chosen]


def _error(report: Any) -> str:
    if crash := getattr(report.longrepr, "reprcrash", None):
        return " ".join(crash.message.split())[:500]
    last = report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longreprtext
    return str(last).strip().rpartition("\n")[-1].removeprefix("E ").strip()


@dataclass(eq=False)
class _Plugin:
    sample: int | None
    left_out: Sequence[str]
    done: Collection[str]
    send: Send

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        from vllm.platforms import current_platform

        self.send({"collected": len(items)})
        chosen = [i for i in items if not any(re.search(each, i.nodeid) for each in self.left_out)]
        chosen = _sample(chosen, self.sample) if self.sample else chosen
        items[:] = [item for item in chosen if item.nodeid not in self.done]
        # Upstream uses its Triton-free runner only on other CPUs. Our x86 wheels use it too.
        if getattr(current_platform, "uses_standalone_cpu_model_runner", bool)():
            for node in {node for item in items for node in item.listchain()}:
                marks = node.own_markers
                marks[:] = [m for m in marks if "non-x86" not in m.kwargs.get("reason", "")]

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.send({"test": report.nodeid, "outcome": report.outcome, "error": _error(report)})

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.send({"started": nodeid})

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            error = "" if report.passed else _error(report)
            self.send({"test": report.nodeid, "outcome": report.outcome, "error": error})


def _run(argv: list[str], plugin: Callable[[Send], _Plugin], send: Send) -> None:
    code = pytest.main(argv, plugins=[plugin(send)])
    if code in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        sys.exit(code)


def _record(file: str, ending: Ending, found: dict[str, Any]) -> bool:
    """Whether a crash has left tests of this file to run."""
    running = None
    for event in ending.sent:
        found["collected"] = event.get("collected", found["collected"])
        running = event.get("started", running)
        if "test" in event and found["tests"].get(event["test"], {}).get("outcome") != "failed":
            found["tests"][event.pop("test")] = event
    if ending.fault:
        error = f"the process {ending.fault}"
        found["tests"][running or file] = {"outcome": "failed", "error": error}
    return bool(ending.fault and running)


def main(
    files: list[str],
    sample: int | None,
    left_out: list[str],
    denied_probes: list[str],
    workers: int,
    seconds: int,
    out: str,
) -> None:
    sys.path.insert(0, str(Path.cwd()))
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    # A test asks torch what the CPU can do. On a better CPU, it would then call absent kernels.
    for probe in set(denied_probes) & set(vars(torch.cpu)):
        setattr(torch.cpu, probe, lambda: False)
    # Some tests import `_C` by name. That would load a second variant, or one that is not there.
    stand_in = sys.modules.setdefault("vllm._C", types.ModuleType("vllm._C"))
    vars(sys.modules["vllm"]).setdefault("_C", stand_in)
    for name in _SHARED:
        with suppress(Exception):  # pytest meets it again, and reports it
            importlib.import_module(name)
    # After each test, upstream collects garbage. Looking through our imports would take most time.
    gc.freeze()
    gc.unfreeze = lambda: None
    options = [
        "-q",
        "--disable-warnings",
        "--tb=short",
        "--durations=3",
        "-p",
        "no:cacheprovider",
        "--rootdir=.",
    ]
    options += [f"--timeout={seconds}", "--timeout-method=thread"]
    results: dict[str, Any] = {file: {"collected": 0, "tests": {}} for file in files}
    while files:
        plugins = {f: partial(_Plugin, sample, left_out, set(results[f]["tests"])) for f in files}
        jobs = [partial(_run, [f, *options], plugins[f]) for f in files]
        endings = zip(files, run_all(jobs, workers, float("inf")), strict=True)
        files = [file for file, ending in endings if _record(file, ending, results[file])]
    Path(out).write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    main(**arguments())
