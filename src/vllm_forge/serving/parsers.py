"""The options with which a server reads a model's tool calls and its reasoning."""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from vllm_forge import process
from vllm_forge.models import config
from vllm_forge.models.assessment import Assessment

_SCRIPT = Path(__file__).with_name("scripts") / "try_parsers.py"
_SECONDS = 600
_ANSWER = "parsers.json"
_TEMPLATES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")
"""In the order that transformers prefers them."""
_WORTH_ASKING = re.compile("tool|think")


class _NoAnswer(Exception):
    """There may be one next time, as after a network fault."""


def _template(judged: Assessment) -> str:
    """Its text, or that of all of them if the model has several."""
    for name in _TEMPLATES:
        if not (path := judged.place.file(judged.ctx, name)):
            continue
        if path.suffix == ".jinja":
            return path.read_text(encoding="utf-8", errors="replace")
        if found := config.read(path).values.get("chat_template"):
            return str(found)
    return ""


def _ask(judged: Assessment, given: Namespace, template: str) -> dict[str, Any]:
    """It takes as long as importing vLLM does, so the answer is kept in the cache."""
    ctx, vllm, place = judged.ctx, judged.vllm, judged.place
    if not vllm or vllm.obstacle:
        return {}
    venv = vllm.installed.venv

    def make(folder: Path) -> None:
        ctx.reporter.note("trying vLLM's parsers on the model's chat template")
        argv: process.Argv = [venv.python, _SCRIPT, folder / _ANSWER, place.without_weights]
        nowhere = process.Log(Path(os.devnull))  # the words may hold a key
        if not process.run([*argv, *vllm.words], nowhere, env=vllm.env, timeout=_SECONDS).ok:
            raise _NoAnswer

    folders = [place.config.parent] * (place.hub != "huggingface")  # there, its name is the commit
    folders += [Path(given.tokenizer)] if given.tokenizer else []
    files = [*venv.site_packages.glob("*.dist-info")]
    files += [Path(name) for name in (given.config, given.chat_template) if name]
    for pattern in ("*.json", "*.jinja", "additional_chat_templates/*"):
        files += [path for folder in folders for path in folder.glob(pattern)]
    # --chat-template may be the text itself, which is too long for Path.exists.
    times = {str(path): path.stat().st_mtime_ns for path in filter(os.path.exists, files)}
    inputs = [_ANSWER, place.config, template, list(vllm.words), sorted(times.items())]
    try:
        return dict(json.loads((ctx.store.entry("models", inputs, make) / _ANSWER).read_bytes()))
    except _NoAnswer:
        return {}


def options(judged: Assessment, given: Namespace) -> dict[str, object]:
    """It says what it has chosen. What the user has set is left alone."""
    wants_tools = given.tool_call_parser is None and given.enable_auto_tool_choice is not False
    wants_reasoning = given.reasoning_parser is None
    if not (wants_tools or wants_reasoning):
        return {}
    template, note = _template(judged), judged.ctx.reporter.note
    is_replaced = given.chat_template or given.tokenizer
    if not (template or is_replaced):
        return {}
    found = _ask(judged, given, template) if is_replaced or _WORTH_ASKING.search(template) else {}
    chosen: dict[str, object] = {}
    if wants_tools and found.get("tools"):
        chosen |= {"enable_auto_tool_choice": True, "tool_call_parser": found["tools"]}
        note(f"tool calls are read with the parser {found['tools']}")
    elif wants_tools:
        why = "no parser for tool calls is known to suit the chat template; to choose one"
        if lossy := found.get("lossy"):
            why = f"{lossy} reads this model's tool calls, but loses some other answers; to use it"
        note(f"{why}, add -- --enable-auto-tool-choice --tool-call-parser {lossy or 'NAME'}")
    if wants_reasoning and found.get("reasoning"):
        chosen["reasoning_parser"] = found["reasoning"]
        note(f"reasoning is read with the parser {found['reasoning']}")
    elif wants_reasoning and found.get("thinks", "think" in template):
        note(
            "no parser for reasoning is known to suit the chat template; to choose one, add "
            "-- --reasoning-parser NAME"
        )
    return chosen
