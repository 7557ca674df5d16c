"""The rules of a source's .gitignore files, read without git."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec


def _text(path: Path) -> str:
    return os.fsdecode(path.read_bytes()).removeprefix("\ufeff") if path.is_file() else ""


class Rules:
    """Those of one file."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._rules: list[tuple[str, re.Pattern[str], bool]] = []
        for line in lines:
            text = line if line.endswith("\\ ") else line.rstrip(" ")
            # pathspec lets a rule match all that is inside a folder, and git asks level by level.
            # So each name gets a last part of its own, which only the end of the rule can match.
            body = text.removeprefix("!").removesuffix("/")
            has_place = "/" in body
            body += "/*" * body.endswith("/**")
            with suppress(ValueError, re.error):  # for git, a malformed rule matches nothing
                if text.strip("!/") and not text.startswith("#"):
                    (pattern,) = GitIgnoreSpec.from_lines([f"/{body.lstrip('/')}/\0"]).patterns
                    self._rules += [(text, pattern.regex, has_place)] if pattern.regex else []

    def last(self, name: str, is_folder: bool) -> str | None:
        """The rule that decides, which may start with `!`. Folders above are not considered."""
        path, base = f"{name}/\0", f"{name.rpartition('/')[2]}/\0"
        for text, pattern, has_place in reversed(self._rules):
            if pattern.search(path if has_place else base) and (
                is_folder or not text.endswith("/")
            ):
                return text
        return None


class Ignores:
    def __init__(self, top: Path) -> None:
        self._top = top
        self._read: dict[str, Rules] = {}
        listed = re.findall(r"(?m)^\s*path\s*=\s*(.+?)/?\s*$", _text(top / ".gitmodules"))
        self.submodules = frozenset(listed)
        """They belong to the source, and its rules end where they start."""

    def _of(self, folder: str) -> Rules:
        if folder not in self._read:
            text = _text(self._top / folder / ".gitignore")
            self._read[folder] = Rules(re.split(r"\r?\n", text))
        return self._read[folder]

    def last(self, name: str, is_folder: bool) -> str | None:
        """As `Rules.last`. The nearest .gitignore that has a rule for the name decides."""
        for start in reversed([0, *(cut.end() for cut in re.finditer("/", name))]):
            rule = self._of(name[:start]).last(name[start:], is_folder)
            if rule or name[:start].rstrip("/") in self.submodules:
                return rule
        return None
