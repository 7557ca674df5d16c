"""Builds of a tiny fork through the real command, which a test can watch, stall and kill."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from support import tiny_vllm

KERNEL = "csrc/cpu/activation.cpp"


def until(condition, what):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.03)
    return found


class Project:
    def __init__(self, folder, cache):
        """No cache has seen its source, so every stage has work to do."""
        self.folder, self.cache, self.mark = folder, cache, f"/{uuid.uuid4()}"
        self.source = tiny_vllm.fork(folder / "fork")
        (self.source / "vllm/mark.py").write_text(f"MARK = {self.mark!r}\n")
        self.append(KERNEL, f'extern "C" const char* mark() {{ return "{self.mark}"; }}')

    def append(self, name, line):
        with (self.source / name).open("a") as file:
            file.write(f"\n{line}\n")

    def command(self, *words):
        program = Path(sys.executable).with_name("vllm-forge")
        isa = () if "--isa" in words else ("--isa", "avx2")
        fixed = ("build", "--target", "cpu-x86", *isa, "--smoke", "audit", "--json")
        return [*map(str, (program, *fixed, "--source", self.source, *words))]

    def environment(self, **variables):
        """Every descendant inherits PATH, so the mark in it shows whose they are."""
        path = os.environ["PATH"] + os.pathsep + self.mark
        own = {"VLLM_FORGE_CACHE": self.cache, "PATH": path} | variables
        return os.environ | {name: str(value) for name, value in own.items()}

    def start(self, *words, umask=0o022, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env = self.environment(**variables)
        # A background job inherits "ignore Ctrl-C" from its shell.
        heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            self.command(*words), env=env, umask=umask, preexec_fn=heed, **pipes
        )

    def finish(self, running):
        output, self.said = running.communicate(timeout=300)
        assert running.returncode == 0, self.said
        return json.loads(output)

    def build(self, *words, **variables):
        return self.finish(self.start(*words, **variables))

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self.mark in process.environ().get("PATH", ""):
                    found.append(process)
        return found

    def process(self, *words):
        """Wait for a process with all of `words` in its command line."""

        def find():
            for process in self.processes():
                with suppress(psutil.Error):
                    if all(word in " ".join(process.cmdline()) for word in words):
                        return process
            return None

        return until(find, words)

    def stall(self):
        """The compiler of KERNEL will wait for a header. Returns what lets later ones through."""
        gate = self.folder / "gate.h"
        os.mkfifo(gate)
        self.append(KERNEL, f'#include "{gate}"')

        def open_gate():
            held = os.open(gate, os.O_RDWR)
            (self.folder / "empty.h").touch()
            (self.folder / "empty.h").replace(gate)
            os.close(held)

        return open_gate

    def stalled_compiler(self):
        compiler = self.process("cc1plus", "activation.cpp")
        until(lambda: compiler.status() == psutil.STATUS_SLEEPING, "the compiler to wait")
        return compiler

    def compiled(self):
        """The object files of the last run that ran anything."""
        log = max((self.cache / "logs").iterdir(), key=lambda path: path.stat().st_mtime_ns)
        return [Path(line).name for line in log.read_text().splitlines() if "Building CXX" in line]
