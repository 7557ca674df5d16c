"""A strict reading of the command line, derived from the task signatures.

invoke parses the same words afterwards. Left to itself it exits 1 on a mistake, reads a stray word
as another task to run, takes `--help` for a path, and accepts `--dry` without obeying it.
"""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable, Sequence
from typing import NoReturn

from invoke.collection import Collection
from invoke.exceptions import ParseError
from invoke.parser.context import ParserContext
from invoke.parser.parser import Parser

from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.settings import REPEATABLE, Settings, flag

_HELP = {name: field.description for name, field in Settings.model_fields.items()} | {
    "dry_run": "Show what would be removed, and remove nothing.",
    "json": "Print one JSON document on standard output.",
    "debug": "Show a traceback with an error.",
}
_OPERANDS = {
    "path": "A result folder or a wheel.",
    "model": "A model's folder, or its name on a hub.",
    "url": "The server's address, such as http://127.0.0.1:8000.",
    "file": "A log, or - for standard input.",
}
_PASSES_ON = "serve"
# invoke's own options that change nothing in what a task does.
_HARMLESS = {"collection", "search-root", "config", "debug", "write-pyc", "help"}


class _TaskParser(argparse.ArgumentParser):
    def __init__(self, program: str, name: str, body: Callable[..., None]) -> None:
        super().__init__(f"{program} {name}", description=body.__doc__, allow_abbrev=False)
        self._choices = []
        for parameter in list(inspect.signature(body).parameters.values())[1:]:
            word, text = flag(parameter.name), _HELP.get(parameter.name)
            if parameter.default is parameter.empty:
                word, text = parameter.name.upper(), _OPERANDS[parameter.name]
                kind = str if parameter.name == "file" else _value
                self.add_argument(parameter.name, metavar=word, type=kind, help=text)
            elif parameter.default is False:
                self.add_argument(word, action="store_true", help=text)
            else:
                self.add_argument(word, type=_value, help=text)
            self._choices.append(word)
        if name == _PASSES_ON:
            self._choices.append("and vLLM's own options after --")

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message}.", f"`{self.prog}` takes: {', '.join(self._choices)}.")


def _value(text: str) -> str:
    if not text or text.startswith("-"):
        raise argparse.ArgumentTypeError(f"{text!r} is empty or starts with a dash")
    return text


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our words, and those after `--`, which invoke would join into one."""
    place = words.index("--") if "--" in words else len(words)
    return list(words[:place]), list(words[place + 1 :])


def check(program: str, words: Sequence[str], tasks: Collection, core: ParserContext) -> None:
    """Return if invoke will read `words` as meant. Prints a task's help and exits when asked to."""
    names = list(tasks.task_names)
    try:
        parsed = Parser(initial=core, ignore_unknown=True).parse_argv(split(words)[0])
    except (ParseError, ValueError) as error:
        raise RequestError(f"{error}.", f"Choose a task from: {', '.join(names)}.") from error
    given = {arg.names[0]: arg.value for arg in parsed[0].args.values() if arg.got_value}
    rest = parsed.unparsed
    if isinstance(given.get("help"), str):
        rest = [given["help"], "--help"]
    if not rest:
        return
    name, *options = rest
    if name not in names:
        raise invalid_choice("task", name, names)
    parser = _TaskParser(program, name, tasks[name].body)
    for option in given.keys() - _HARMLESS:
        parser.error(f"--{option} does not apply to {name}")
    if "--" in words and name != _PASSES_ON:
        parser.error("nothing can follow --")
    flags = [option.partition("=")[0] for option in options if option.startswith("--")]
    for option in flags:
        if flags.count(option) > 1 and option not in map(flag, REPEATABLE):
            parser.error(f"{option} is given twice")
    parser.parse_args(options)
