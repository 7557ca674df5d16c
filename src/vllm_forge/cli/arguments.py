"""The command line. A mistake in it exits with code 2, and names the choices."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm_forge.cli import tasks
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.settings import REPEATABLE, flag


class _Parser(argparse.ArgumentParser):
    advice = f"Choose a task from: {', '.join(tasks.TASKS)}."

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message}.", self.advice)


def _value(text: str) -> str:
    if not text or text.startswith("-"):
        raise argparse.ArgumentTypeError(f"{text!r} is empty or starts with a dash")
    return text


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our words, and those after `--`."""
    place = words.index("--") if "--" in words else len(words)
    return list(words[:place]), list(words[place + 1 :])


def task_of(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The task and its words. Before it stand only options of invoke that change no task."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for names in ("-h --help", "-l --list", "-V --version", "-d --debug", "--write-pyc"):
        parser.add_argument(*names.split(), action="store_true")
    for names in ("-c --collection", "-r --search-root", "-f --config", "-F --list-format"):
        parser.add_argument(*names.split())
    parser.add_argument("rest", nargs=argparse.REMAINDER)
    given = parser.parse_args(split(words)[0])
    if given.list or not given.rest:
        return None, []
    if (name := given.rest[0]) not in tasks.TASKS:
        raise invalid_choice("task", name, tasks.TASKS)
    return name, ["--help"] if given.help else [*words[words.index(name) + 1 :]]


def parse(program: str, name: str, words: Sequence[str]) -> tuple[dict[str, Any], list[object]]:
    """A task's options, and the arguments of its command. Prints its help and exits if asked to."""
    task, (ours, further) = tasks.TASKS[name], split(words)
    parser = _Parser(f"{program} {name}", description=task.summary, allow_abbrev=False)
    choices = [*map(str.upper, task.operands), *map(flag, tasks.options(name))]
    choices += ["and vLLM's own options after --"] * task.passes_on
    parser.advice = f"`{parser.prog}` takes: {', '.join(choices)}."
    for operand in task.operands:
        kind, text = str if operand == "file" else _value, tasks.OPERANDS[operand]
        parser.add_argument(operand, metavar=operand.upper(), type=kind, help=text)
    for option, text in tasks.options(name).items():
        if option not in REPEATABLE and [w.split("=")[0] for w in ours].count(flag(option)) > 1:
            parser.error(f"{flag(option)} is given twice")
        if tasks.takes_no_value(option):
            parser.add_argument(flag(option), action="store_true", help=text)
        else:
            action = "append" if option in REPEATABLE else "store"
            parser.add_argument(flag(option), dest=option, action=action, type=_value, help=text)
    if "--" in words and not task.passes_on:
        parser.error("nothing can follow --")
    options = vars(parser.parse_args(ours))
    operands = [options.pop(each) for each in (*task.operands, *task.switches)]
    return options, operands + [further] * task.passes_on
