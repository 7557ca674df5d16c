"""The two entry points: tasks.py for `invoke`, and the installed `vllm-forge` command."""

from __future__ import annotations

import sys
from importlib.metadata import version

from invoke.collection import Collection
from invoke.program import Program

from vllm_forge.cli import arguments, outcome, tasks
from vllm_forge.errors import RequestError


class _Forge(Program):
    def print_help(self) -> None:
        """Without invoke's options for shell commands, which no task of ours runs."""
        print(f"Usage: {self.binary} TASK [OPTIONS]\n       {self.binary} TASK --help\n")
        self.list_tasks()


def _checked(name: str, program: Program) -> Collection:
    collection = Collection.from_module(tasks)
    try:
        arguments.check(name, sys.argv[1:], collection, program.initial_context)
    except RequestError as error:
        outcome.fail(error, "--json" in arguments.split(sys.argv)[0])
    return collection


def checked_tasks() -> Collection:
    """For tasks.py, which invoke loads before it parses a task's arguments."""
    return _checked("invoke", Program())


def main() -> None:
    name = "vllm-forge"
    program = _Forge(name=name, binary=name, version=version(name), namespace=Collection())
    program.namespace = _checked(name, program)
    program.run()
