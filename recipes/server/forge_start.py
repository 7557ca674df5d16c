"""Import vLLM once, for the question about a model and for every process of its server.

The argument is a pipe with one order a line. An order with `spares` is the last: this process then
runs the `vllm` command. Any other is a script, which runs in a fork. Each answer is a marked line.
"""

import ast
import gc
import importlib
import inspect
import json
import os
import re
import runpy
import signal
import sys
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NoReturn

import forge_spares

_MARK = "@start "
_WORKER = "vllm.v1.executor.multiproc_executor"
"""A spawned worker too imports this before its plugins. With more, their patches might be late."""
_COMMAND = "import vllm.entrypoints.cli."
_OMNI = re.compile(r"if maybe_run_omni\(\):\s+return")


def _say(**answer: object) -> None:
    print(f"\n{_MARK}{json.dumps(answer)}", flush=True)


def _refuse(why: str) -> NoReturn:
    _say(refusal=why)
    os._exit(0)


def _imports_first(main: Any) -> bool:
    """Whatever else the command did before its imports would now come after them."""
    function: Any = ast.parse(inspect.getsource(main)).body[0]
    for step in map(ast.unparse, () if function.decorator_list else function.body):
        if step == f"{_COMMAND}serve":
            return True
        if not (step.startswith(_COMMAND) or _OMNI.fullmatch(step)):
            break
    return False


def _has_threads() -> bool:
    """A fork would lose them. OpenBLAS ends its own at a fork, and starts them again later."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return len(list(Path("/proc/self/task").iterdir())) > 1


def _import() -> forge_spares.Imported:
    read: set[str] = set()
    usual: Any = type(os.environ)

    def look_up(self: Any, name: str) -> Any:
        read.add(name)
        return usual.__getitem__(self, name)

    # vLLM sets this for its workers, and torch reads it at its import.
    os.environ["TORCHINDUCTOR_CPP_DYNAMIC_THREADS"] = "1"
    os.environ.__class__ = type("Watched", (usual,), {"__getitem__": look_up})
    gc.disable()
    if not _imports_first(distribution("vllm").entry_points["vllm"].load()):
        _refuse("its `vllm` command does more before its imports than the one that we know")
    importlib.import_module(_WORKER)
    with suppress(ImportError):
        importlib.import_module("openai")  # the front end and the workers both come to need it
    gc.freeze()  # or each fork would copy every page that the collector looks at
    gc.enable()
    os.environ.__class__ = usual
    if _has_threads():
        _refuse("its import starts a thread")
    return forge_spares.Imported(read)


def _run(argv: list[str]) -> None:
    sys.argv[:] = argv
    runpy.run_path(argv[0], run_name="__main__")


def _in_fork(imported: forge_spares.Imported, argv: list[str], seconds: int) -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        for file in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), file)
        signal.alarm(seconds)
        imported.adopt(dict(os.environ))
        _run(argv)
        os._exit(0)
    finally:
        os._exit(1)


def main() -> None:
    with Path(sys.argv.pop()).open(encoding="utf-8") as orders:
        imported = _import()
        _say(ok=True)
        while "spares" not in (order := json.loads(orders.readline())):
            _say(ok=_in_fork(imported, **order))
    os.environ.update(order["env"])
    if why := imported.obstacle():
        _refuse(why)
    _say(ok=True)
    forge_spares.keep(order["spares"], imported)
    _run(order["argv"])


if __name__ == "__main__":
    main()
