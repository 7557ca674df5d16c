"""The two entry points: tasks.py for `invoke`, and the installed `vllm-forge` command."""

import sys
import textwrap
from importlib.metadata import version

from vllm_forge.cli import arguments, outcome, streams
from vllm_forge.cli.tasks import TASKS
from vllm_forge.errors import RequestError


def run(program: str) -> None:
    """Perform the task on the command line, or list the tasks, and exit."""
    streams.guard()
    words = sys.argv[1:]
    try:
        name, own = arguments.task_of(words)
        options, operands = arguments.parse(program, name, own) if name else ({}, [])
    except RequestError as error:
        outcome.fail(error, "--json" in arguments.split(words)[0])
    if name:
        outcome.perform(name, options, *operands)
    elif {"-V", "--version"}.intersection(words):
        print("vllm-forge", version("vllm-forge"))
    else:
        print(f"Usage: {program} TASK [OPTIONS]\n       {program} TASK --help")
        for title, for_maintainers in (("Tasks", False), ("Tasks for maintainers", True)):
            print(f"\n{title}:\n")
            for name, task in TASKS.items():
                if task.for_maintainers == for_maintainers:
                    print(
                        textwrap.fill(f"  {name:<15}{task.summary}", 99, subsequent_indent=" " * 17)
                    )
    sys.exit(0)


def main() -> None:
    run("vllm-forge")
