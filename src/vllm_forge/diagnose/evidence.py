"""What a log shows beside its error: whose code failed, what is there, and the arguments."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator

Seen = tuple[int, str]
"""The number of a line, and what a sign matched in it."""

_KNOWN = "vllm|vllm_ascend|torch|torch_npu|transformers|transformers_modules|triton"
_PACKAGE = re.compile(
    rf"(?:.*-packages/|(?!.*-packages/)(?:.*/)?(?=(?:{_KNOWN})/(?!.*lib/python)))(\w+)"
)
_GO_BETWEEN = re.compile(r"^<|(?:^|/)torch/(?:nn/modules/module|utils/_contextlib|_ops)\.py")
_OPTION = re.compile(r"(^Leave out |\b[Pp]ass )?--([a-z-]+)( b?float\d+| auto)?")


def package(frame: str) -> str:
    """Whose code a frame is in. Python's own and torch's dispatch only pass a call on."""
    path = re.sub(r"\\+", "/", frame.split('"')[1])
    if _GO_BETWEEN.search(path):
        return ""
    if found := _PACKAGE.match(path):
        return found[1]
    own = "/lib/python3" in path or re.split(r"[/.]", path)[0] in sys.stdlib_module_names
    return "" if own else path


def presence(name: str, seen: Iterable[Seen]) -> list[str]:
    """The last line that has a name, be it as CMake's HAVE_A_B or as pip's a-b-1.0."""
    spelt = "[-_./]?".join(filter(str.isalnum, name))
    word = re.compile(rf"(?i)(?<!\S)(?:\w*HA(?:VE|S)_)?{spelt}(?:-\d\S*|[<=>~]\S*)?(?!\S)")
    found = [(number, text, hit[0]) for number, text in seen if (hit := word.search(text))]
    return [f"line {at}: {text if len(text) < 200 else hit}" for at, text, hit in found[-1:]]


def arguments(fix: str, seen: Iterable[Seen]) -> Iterator[tuple[str, bool]]:
    """The last value of each option that a fix names, and whether it is as the fix asks."""
    for verb, option, asked in _OPTION.findall(fix):
        key = option.replace("-", "[-_]")
        given = re.compile(rf"(?:--{key}(?![\w-])[= ]?|(?<![\w-]){key}(?:=|': )'?)([\w.]*)")
        found = [(number, hit[1]) for number, text in seen if (hit := given.search(text))]
        for number, value in found[-1:]:
            done = ("None", "auto") if verb == "Leave out " else (asked.strip() or "True",)
            followed = bool(verb) and (value.removeprefix("torch.") or "True") in done
            shown = f"--{option} is {'already ' * followed}{value or 'given'}"
            yield f"line {number}: {shown}", followed
