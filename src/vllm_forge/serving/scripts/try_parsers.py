"""Find the parsers of the installed vLLM that read what a model's chat template writes.

The template writes a tool call, a thought and some ordinary answers, as the model has learned to.
A parser is right if it gives all of them back, both whole and token by token.

The arguments are a file for the answer, and then those of `vllm serve`.
"""

import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

# The server's own parser, first of all, so that modules load in the order that they do there.
from vllm.entrypoints.cli.serve import ServeSubcommand

# isort: split
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.hf import load_chat_template, safe_apply_chat_template
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

QUESTION, THOUGHT = "What is the weather in Oslo?", "Let me consider that."
ANSWERS = ("It is mild, and 1 < 2.", '{"city": "Oslo", "days": 3}', "[1, 2] is a list.")
CALL = ("get_weather", {"city": "Oslo", "days": 3})
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name."},
        "days": {"type": "integer", "description": "How many."},
    },
    "required": ["city", "days"],
}
FUNCTION = {"name": CALL[0], "description": "Gives a forecast.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
SWITCHES = ("enable_thinking", "thinking")
OPEN_THOUGHT = re.compile(r"<([\w:]*think\w*)>\s*$")
EMPTY_THOUGHT = re.compile(r"^(<[\w:]*think\w*>)?\s*</[\w:]*think\w*>\s*")
USUAL_FOR_TOOLS = ("hermes", "qwen3_xml", "llama3_json", "mistral", "pythonic", "glm47")
USUAL_FOR_REASONING = ("deepseek_r1", "qwen3", "deepseek_v3")
"""The first owners of the formats that several parsers read."""


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: Any = ()


@dataclass
class Sample:
    settings: dict[str, Any]
    """The variables of the template."""
    tools: Any
    prompt: list[int]
    output: list[int]
    meant: Reply


class Chat:
    """A model's template and tokenizer, as the server uses them."""

    def __init__(self, options: Any) -> None:
        self.config = AsyncEngineArgs.from_cli_args(options).create_model_config()
        self.tokenizer = cached_tokenizer_from_config(self.config)
        self.template = load_chat_template(options.chat_template)
        self.defaults = options.default_chat_template_kwargs or {}
        stops = self.config.try_get_generation_config().get("eos_token_id")
        self.stops = {self.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}

    def write(self, settings: dict[str, Any], tools: Any = None, *reply: Any) -> str:
        text: str = safe_apply_chat_template(
            self.config,
            self.tokenizer,
            [{"role": "user", "content": QUESTION}, *reply],
            tools=tools,
            chat_template=self.template,
            tokenize=False,
            **settings | {"add_generation_prompt": not reply},
        )
        return text

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def modes(self) -> Iterator[tuple[dict[str, Any], bool]]:
        """Settings, and whether the model is sure to think with them. The default comes first."""
        each, thinking = [self.defaults], None
        for switch in SWITCHES:
            on, off = (self.defaults | {switch: value} for value in (True, False))
            if self.write(on) != self.write(off):
                each, thinking = [self.defaults, on, off], self.write(on)
                break
        for settings in each:
            prompt = self.write(settings)
            yield settings, prompt == thinking or bool(OPEN_THOUGHT.search(prompt))

    def _continuation(self, prompt: str, whole: str) -> str:
        """What the model would generate, without the token that ends its turn."""
        start, turn = (self.encode(text.rpartition(QUESTION)[2]) for text in (prompt, whole))
        # The two may differ in their white space.
        given = [token for token in start if self.tokenizer.decode([token]).strip()]
        while given and turn and (turn[0] == given[0] or self.tokenizer.decode(turn[:1]).isspace()):
            given = given[1:] if turn.pop(0) == given[0] else given
        turn = list(takewhile(lambda token: token not in self.stops, turn))
        return EMPTY_THOUGHT.sub("", self.tokenizer.decode(turn).strip())

    def sample(self, settings: dict[str, Any], tools: Any, meant: Reply) -> Sample:
        message: dict[str, Any] = {"role": "assistant", "content": meant.content}
        if meant.reasoning:
            message |= dict.fromkeys(("reasoning", "reasoning_content"), meant.reasoning)
        for name, arguments in meant.calls:
            function = {"name": name, "arguments": arguments}
            message["tool_calls"] = [{"id": "call12345", "type": "function", "function": function}]
        prompt = self.write(settings, tools)
        text = self._continuation(prompt, self.write(settings, tools, message))
        if meant.content in text and not meant.calls:
            text = text.partition(meant.content)[0] + meant.content
        elif not meant.calls:
            raise ValueError("the template does not write an answer as it is")
        # Most templates leave out the thoughts of earlier turns.
        if meant.reasoning not in text and (tag := OPEN_THOUGHT.search(prompt)):
            end = f"</{tag[1]}>"
            text = meant.reasoning + end + text.rpartition(end)[2]
        if meant.reasoning not in text:
            meant = Reply("", meant.content, meant.calls)
        return Sample(settings, tools, self.encode(prompt), self.encode(text), meant)

    def samples(self, tools: Any, *, with_thoughts: bool) -> Iterator[Sample]:
        for settings, thinks in self.modes():
            thought = THOUGHT * (thinks and with_thoughts)
            if tools:
                yield self.sample(settings, tools, Reply(thought, "", [CALL]))
            yield from (self.sample(settings, tools, Reply(thought, text)) for text in ANSWERS)

    def with_and_without_tools(self, *, with_thoughts: bool) -> list[Sample]:
        both = (self.samples(tools, with_thoughts=with_thoughts) for tools in (TOOLS, None))
        return [each for samples in both for each in samples]

    def _start(self, kind: Any, sample: Sample) -> tuple[Any, Any]:
        tools = {"tools": sample.tools, "tool_choice": "auto"} if sample.tools else {}
        request = ChatCompletionRequest(messages=[], chat_template_kwargs=sample.settings, **tools)

        def make() -> Any:
            options = {"chat_template_kwargs": sample.settings, "model_config": self.config}
            return kind(self.tokenizer, request.tools, **options)

        request = make().adjust_request(request)
        return make(), request

    def _decode(self, request: Any, tokens: list[int]) -> str:
        skips = request.skip_special_tokens is not False
        return str(self.tokenizer.decode(tokens, skip_special_tokens=skips)).rstrip("\ufffd")

    def whole(self, kind: Any, sample: Sample) -> Reply:
        parser, request = self._start(kind, sample)
        parser.set_prompt_token_ids(sample.prompt)
        text = self._decode(request, sample.output)
        reasoning, content, calls = parser.parse(text, request, True, sample.output)
        return Reply(reasoning or "", content or "", [(c.name, c.arguments) for c in calls or ()])

    def streamed(self, kind: Any, sample: Sample) -> Reply:
        parser, request = self._start(kind, sample)
        reply, sent = Reply(), ""
        calls: dict[int, list[str]] = {}
        for count, token in enumerate(sample.output, 1):
            text, is_last = (
                self._decode(request, sample.output[:count]),
                count == len(sample.output),
            )
            new, sent = text[len(sent) :], text
            if delta := parser.parse_delta(new, [token], request, sample.prompt, finished=is_last):
                reply.reasoning += delta.reasoning or ""
                reply.content += delta.content or ""
                for call in (call for call in delta.tool_calls or () if call.function):
                    parts = calls.setdefault(call.index, ["", ""])
                    parts[0] += call.function.name or ""
                    parts[1] += call.function.arguments or ""
        return Reply(reply.reasoning, reply.content, list(calls.values()))

    def reads(self, tools: str | None, reasoning: str | None, samples: Iterable[Sample]) -> bool:
        def is_right(found: Reply, meant: Reply) -> bool:
            calls = [(name, json.loads(arguments)) for name, arguments in found.calls]
            texts = (found.reasoning.strip(), found.content.strip())
            return texts == (meant.reasoning, meant.content) and calls == list(meant.calls)

        with suppress(Exception):  # a parser for another family may fail in any way
            kind = ParserManager.get_parser(tools, reasoning, True, tokenizer=self.tokenizer)
            ways = (self.whole, self.streamed)
            return all(is_right(way(kind, each), each.meant) for each in samples for way in ways)
        return False


def ranked(offered: Collection[str], family: str, usual: Iterable[str]) -> list[str]:
    own = [name for name in offered if family.replace("_", "").startswith(name.replace("_", ""))]
    # `hf` follows a description of the format that the tokenizer itself may carry.
    return [name for name in ("hf", *sorted(own, reverse=True), *usual) if name in offered]


def for_reasoning(chat: Chat, family: str, tools: str | None) -> str | None:
    samples = list(chat.samples(None, with_thoughts=True))
    if not any(each.meant.reasoning for each in samples):
        return None
    usual = [*filter(None, [tools]), *USUAL_FOR_REASONING]
    names = ranked(ReasoningParserManager.list_registered(), family, usual)
    return next((name for name in names if chat.reads(tools, name, samples)), None)


def for_tools(chat: Chat, family: str, reasoning: str | None, *, strictly: bool) -> str | None:
    """Unless `strictly`, a parser has to read only the calls."""
    if CALL[0] not in chat.write(chat.defaults, TOOLS):
        return None
    samples = chat.with_and_without_tools(with_thoughts=bool(reasoning))
    samples = [each for each in samples if strictly or each.meant.calls]
    offered = ToolParserManager.lazy_parsers  # the code behind each name
    for name in ranked(offered, family, USUAL_FOR_TOOLS):
        if chat.reads(name, reasoning, samples):
            return name
    # Any other is taken only if it alone reads the format.
    distinct = {offered[name]: name for name in sorted(offered, reverse=True)}.values()
    right = [name for name in distinct if chat.reads(name, reasoning, samples)]
    return right[0] if len(right) == 1 else None


def choose(words: list[str]) -> dict[str, Any]:
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    options = parser.parse_args(["serve", *words])
    options.model, options.trust_remote_code = options.model_tag, False
    chat = Chat(options)
    family = chat.config.hf_text_config.model_type
    if family == "gpt_oss":  # vLLM writes its prompts without the template, and reads its thoughts
        return {"tools": "openai", "thinks": False}
    tools, lossy, reasoning, thinks = options.tool_call_parser, None, None, False
    theirs = options.reasoning_parser or options.structured_outputs_config.reasoning_parser
    with suppress(Exception):  # a template may refuse a conversation
        if thinks := not theirs and any(each for _, each in chat.modes()):
            reasoning = for_reasoning(chat, family, tools)
    with suppress(Exception):
        tools = tools or for_tools(chat, family, theirs or reasoning, strictly=True)
        lossy = None if tools else for_tools(chat, family, theirs or reasoning, strictly=False)
        # Two parsers of one name were written for each other.
        if thinks and tools:
            samples = chat.with_and_without_tools(with_thoughts=True)
            if any(each.meant.reasoning for each in samples) and chat.reads(tools, tools, samples):
                reasoning = tools
    return {"tools": tools, "lossy": lossy, "reasoning": reasoning, "thinks": thinks}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(choose(sys.argv[2:])), encoding="utf-8")
    os._exit(0)  # taking torch down in good order takes seconds
