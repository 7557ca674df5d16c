"""The engines that benchmarks/tuning.py compares. Each stays loaded while they take turns."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from vllm_forge.backends.cpu.schema import Variant
from vllm_forge.smoke.sandbox import Sandbox

SCRIPTS = Path(__file__).with_name("scripts")
CORES = sorted(os.sched_getaffinity(0))
_PAUSE = 1.2
"""After a request, the processes of a server keep a core busy for one second."""
Ask = Callable[[str, int, int], Any]
"""Takes a measure of speed.py, a seed, and a number of new tokens."""
Engine = AbstractContextManager[Ask]


@contextmanager
def _running(python: Path, env: dict[str, str], log: Path, **engine: Any) -> Iterator[Ask]:
    reading, writing = os.pipe()
    argv = [str(python), str(SCRIPTS / "speed.py"), json.dumps(engine), str(writing)]
    with log.open("a") as out, os.fdopen(reading) as answers:
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": out, "stderr": out}
        with subprocess.Popen(argv, env=env, pass_fds=[writing], text=True, **streams) as child:
            os.close(writing)

            def ask(*question: object) -> Any:
                time.sleep(_PAUSE)
                print(json.dumps(question), file=child.stdin, flush=True)
                if not (line := answers.readline()):
                    raise SystemExit(f"An engine did not run. See {log}.")
                return json.loads(line)

            yield ask


def _held_to(variant: Variant) -> dict[str, str]:
    mkl = {"MKL_ENABLE_INSTRUCTIONS": "AVX2"} if variant.name == "avx2" else {}
    return variant.held_to | mkl | {"FORGE_CPU_VARIANT": variant.name}


def vllm(box: Sandbox, variant: Variant, model: Path, log: Path, **more: Any) -> Engine:
    """In one process, and otherwise with the libraries and threads that `serve` gives it."""
    preloads = [
        *box.venv.site_packages.glob("vllm/libs/libtcmalloc*"),
        *box.shared.dependencies.root.glob("lib/libiomp5.so"),
    ]
    env = {
        "LD_PRELOAD": ":".join(map(str, preloads)),
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "OMP_NUM_THREADS": str(len(CORES)),
    }
    options = {"model": str(model), "dtype": "bfloat16", "distributed_executor_backend": "uni"}
    env = box.env | _held_to(variant) | env
    return _running(box.venv.python, env, log, kind="vllm", **options | more)


@contextmanager
def server(prefix: Path, variant: Variant, model: Path, log: Path, *more: str) -> Iterator[Ask]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [sys.executable, "-m", "vllm_forge", "serve", str(model), f"--prefix={prefix}", "--json"]
    argv += [f"--port={port}", "--context=4224", *more]
    env = os.environ | _held_to(variant)
    with log.open("a") as out:
        child = subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=out)
    try:
        assert child.stdout
        child.stdout.readline()  # it prints its report when it is ready
        url = f"http://127.0.0.1:{port}/v1"
        with _running(Path(sys.executable), env, log, kind="server", url=url) as ask:
            yield ask
    finally:
        child.terminate()
        child.wait()


def llama_cpp(python: Path, model: Path, log: Path) -> Engine:
    options = {"kind": "llama.cpp", "model": str(model), "threads": len(CORES)}
    return _running(python, dict(os.environ), log, **options)
