"""Read a unified diff strictly: every line that states a change is taken or refused."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

LINK = 0o120000
_NO_FILE = "/dev/null"
_MAIL = re.compile(r"From [0-9a-f]{40,64} ")
_COMMIT = re.compile(r"(From |commit )?[0-9a-f]{7,64}( |$)")
_SIGNATURE = re.compile(r"-- ?\n(?!diff )[^-+ @\\\n]|-{14}\d")
_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_NO_NEWLINE = re.compile(rb"\\ .{9}")
"""diff translates the words, so git asks only for this length."""
_FIELD = re.compile(
    r"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)"
    r"|(?:similarity |dissimilarity )?index) (.+)"
)
_EMPTY_BLOBS = re.compile(r"((0+|e69d\w*|473a\w*)(\.\.| \d+$|$)){2}")
_NO_DATE = re.compile(
    r"(1970-01-01|1969-12-31)(?! ..:..:(?!00))|... (Jan  1 .* 1970|Dec 31 .* 1969)|\(nonexistent"
)
_REFUSED = {
    r"Binary files? .* (differ|has changed)|GIT binary patch|Cannot display: ": (
        "changes a binary file"
    ),
    r"(Files|Symbolic links) .* and .* differ$": "does not say how the files differ",
    r"Only in .*: ": "names a file without its content, because diff ran without -N",
    r"File .* is a .* while file ": "changes the type of a file, which only git can describe",
    r"\*{15}( |$)(?=.*\n\*\*\* \d)": "is part of a context diff, not of a unified diff",
    r"\d+(,\d+)?[acd](\d+(,\d+)?)?$": "is part of a diff that was made without -u",
    r"diff --(cc|combined) |@@@+ -|\* Unmerged path ": "is part of the combined diff of a merge",
    r"Submodule .* (\w+\.\.+\w+|contains )": "changes a submodule",
    r"Property changes on: ": "changes Subversion properties",
    r"diff: ": "is an error message from diff",
    r"@@ -\d|\+\+\+ |(old|new|\w+ file) mode \d+$|rename from .*\nrename to ": (
        "has no complete file header before it"
    ),
}


class Unreadable(Exception):
    """Says which line is at fault, and why."""


@dataclass(frozen=True)
class Hunk:
    line: int
    start: int
    body: list[str]
    """Its lines, each with its sign and its line end."""
    cut: bool = False
    """The patch ended early, and blank lines stand in for the rest."""

    def side(self, sign: str) -> list[str]:
        """The lines that the hunk expects (`-`) or leaves (`+`)."""
        return [line[1:] for line in self.body if line[0] in (sign, " ")]


@dataclass(frozen=True)
class Change:
    line: int
    names: tuple[str, ...]
    """The names in its header, also that of a side on which there is no file."""
    old: str | None
    new: str | None
    hunks: list[Hunk]
    commit: int
    """The index of the first change of its commit."""
    verb: str | None = None
    """`rename` or `copy`."""
    mode: int | None = None
    """The mode that it sets."""
    was_link: bool = False
    git: bool = False
    no_prefix: bool = False


def is_name(name: str) -> bool:
    encoded = os.fsencode(name)
    return 0 < len(encoded) < 2048 and not re.search(rb"\0|[^/]{256}", encoded)


def _unquoted(name: str) -> str:
    """git and diff write a name with unusual characters as a C string."""
    if not re.fullmatch(r'"([^"\\]|\\[abfnrtv"\\]|\\[0-3][0-7]{2})*"', name):
        return name
    return os.fsdecode(os.fsencode(name[1:-1]).decode("unicode_escape").encode("latin-1"))


def _name_and_date(line: str) -> tuple[str, str]:
    name, *date = re.split(r"\t| +(?=\d{4}-\d\d-\d\d \d\d:\d\d)", line[4:], maxsplit=1)
    return _unquoted(name), "".join(date)


class Reader:
    def __init__(self, text: str) -> None:
        self.raw = text.removesuffix("\n").split("\n" if "\n" in text else "\r")
        self.lines = [line.removeprefix("\ufeff").rstrip("\r") for line in self.raw]
        self.unended = None if text.endswith("\n") else len(self.raw) - 1
        self.at = 0
        self.commit = 0

    def peek(self, ahead: int = 0) -> str:
        return "".join(self.lines[self.at + ahead : self.at + ahead + 1])

    def refuse(self, cause: str, at: int | None = None) -> Unreadable:
        at = min(self.at if at is None else at, len(self.lines) - 1)
        return Unreadable(f"line {at + 1} ({self.lines[at][:100]!r}) {cause}.")

    def at_names(self, ahead: int = 0) -> bool:
        return self.peek(ahead).startswith("--- ") and self.peek(ahead + 1).startswith("+++ ")

    def changes(self) -> list[Change]:
        found: list[Change] = []
        # diff translates its remarks, but each one names a folder that it compares.
        compared = re.search(r"(?m)^diff -[a-z]*r.* ([^/\s]+)/\S+ \S+$", "\n".join(self.lines))
        end = None  # of the last change, unless a commit's message or signature came after it
        while self.at < len(self.lines):
            line, two = self.peek(), f"{self.peek()}\n{self.peek(1)}"
            if line.startswith("diff --git ") or self.at_names():
                found.append(self.plain() if self.at_names() else self.git())
                if not all(is_name(n) and n.strip("./") for n in found[-1].names or [""]):
                    raise self.refuse("has a name that no file can have", found[-1].line - 1)
                end = self.at
                continue
            for pattern, cause in _REFUSED.items():
                if re.match(pattern, two, re.MULTILINE):
                    raise self.refuse(cause)
            if _COMMIT.match(line):
                self.commit, end = len(found), None
            elif _SIGNATURE.match(two):
                end = None
            elif end and line.startswith("@@"):
                raise self.refuse("is not a hunk header such as `@@ -1,3 +1,4 @@`")
            elif end and line.startswith(("+", "-", "\\")):
                raise self.refuse("is outside the lines that the hunk before it counts")
            elif line.startswith("diff -"):
                if end and not self.peek(1):
                    raise self.refuse("has no changes after it, so the patch is cut off")
            elif compared and (self.at == end or self.peek(1).startswith("diff -")):
                roots = {compared[1], compared[0].split()[-1].split("/")[0]}
                if roots.intersection(re.split(r"[\s/:]", line)) and "identical" not in line:
                    raise self.refuse("is a remark from diff about a change that it left out")
            self.at = self.after_message() if _MAIL.match(line) else self.at + 1
        return found

    def after_message(self) -> int:
        """A mail's message may quote a diff. The real one follows `---` and a count of files."""
        dashes = joined = False
        counts: list[int] = []
        starts: dict[int, bool] = {}  # each header of a file, and whether it is git's
        for at in range(self.at + 1, len(self.lines)):
            if _MAIL.match(line := self.lines[at]):
                break
            if re.match(r"Content-Transfer-Encoding: (quoted-printable|base64)", line):
                raise self.refuse("shows that a mail program has encoded the patch", at)
            if dashes and re.match(r" \d+ files? changed", line):
                counts.append(at)
            dashes = line == "---" or (dashes and not line.startswith("@@ -"))
            joined |= bool(starts and re.fullmatch(r"commit [0-9a-f]{40,}( \(.*)?", line))
            if (git := line.startswith("diff --git ")) or self.at_names(at - self.at):
                starts[at] = git
        if counts and counts[-1] > max(starts, default=0):
            raise self.refuse("has no changes after it, so the patch is cut off", counts[-1])
        first = min(starts, default=self.at + 1)
        if counts:
            unclear = first < counts[-1] and (joined or len(counts) > 1)
        else:
            unclear = any(starts.values()) and not starts[first]
        if unclear:
            raise self.refuse("may be a change or a part of the commit message", first)
        return counts[0] if counts else first

    def plain(self) -> Change:
        """From `---` to the end of the last hunk."""
        at = self.at
        headers = [_name_and_date(self.peek(n)) for n in (0, 1)]
        self.at += 2
        hunks = []
        while header := _HUNK.match(self.peek()):
            hunks.append(self.hunk(header, crlf=self.raw[at + 1].endswith("\r")))
        while self.at < len(self.lines) and not self.peek().strip():
            self.at += 1
        if not hunks:
            raise self.refuse("is not followed by a hunk header such as `@@ -1,3 +1,4 @@`", at + 1)
        sides: list[str | None] = []
        for (name, date), sign in zip(headers, "-+", strict=True):
            filled = any(hunk.side(sign) for hunk in hunks)
            if filled and name == _NO_FILE:
                raise self.refuse("names no file for the lines in its hunks", at + len(sides))
            # `diff -N` dates a file that is not there 1970.
            sides.append(name if filled or not (name == _NO_FILE or _NO_DATE.match(date)) else None)
        names = tuple(name for name, _ in headers if name != _NO_FILE)
        return Change(at + 1, names, sides[0], sides[1], hunks, self.commit)

    def hunk(self, header: re.Match[str], crlf: bool) -> Hunk:
        at = self.at
        start, old, new = (int(number or 1) for number in header.groups())
        body: list[str] = []
        self.at += 1
        while self.at < len(self.lines) and (old or new or self.peek().startswith("\\")):
            line = self.raw[self.at].removesuffix("\r" if crlf else "")
            line = line if self.peek() else " " + line  # editors trim a blank line of context
            if _NO_NEWLINE.match(line.encode()) and body and body[-1].endswith("\n"):
                body[-1] = body[-1].removesuffix("\n")
            else:
                old, new = old - (line[0] in " -"), new - (line[0] in " +")
                if line[0] not in " -+" or min(old, new) < 0:
                    raise self.refuse(f"does not fit the counts of the hunk at line {at + 1}")
                if self.at == self.unended and "".join(body).rpartition("\n")[0].endswith("\r"):
                    line = line.removesuffix("\r") + "\r"  # its end was lost with the last newline
                body.append(line + "\n")
            self.at += 1
        # Editors also drop blank lines at the end. Tools write as much context before as after.
        signs = "".join(line[0] for line in body)
        leading = len(signs) - len(signs.lstrip(" ")) if start > 1 else 3
        if old != new or old > leading:
            raise self.refuse("counts more lines than follow it, so the patch is cut off", at)
        if not signs.strip():
            raise self.refuse("starts a hunk that changes nothing", at)
        blank = " \r\n" if body[-1].endswith("\r\n") else " \n"
        return Hunk(at + 1, start, body + [blank] * old, cut=old > 0)

    def git(self) -> Change:
        at, both = self.at, self.peek().removeprefix("diff --git ")
        self.at += 1
        fields = {}
        while field := _FIELD.match(self.peek()):
            fields[field[1]] = _unquoted(field[2])
            self.at += 1
        blobs, _, kept = fields.get("index", "").partition(" ")
        before = fields.get("old mode") or fields.get("deleted file mode") or kept
        after = fields.get("new mode") or fields.get("new file mode", "")
        if "160000" in (before, after):
            raise self.refuse("changes a submodule", at)
        if not all(re.fullmatch(r"(100[0-7]{3}|120000)?", mode) for mode in (before, after)):
            raise self.refuse("has a file mode that git does not write", at)
        if self.peek().startswith(("Binary files ", "GIT binary patch")):
            raise self.refuse("changes a binary file", at)
        if "new mode" in fields and "old mode" not in fields:
            raise self.refuse("has a new mode without an old one", at)
        verb = next(
            (v for v in ("rename", "copy") if fields.keys() & {f"{v} from", f"{v} to"}), None
        )
        moved = (fields.get(f"{verb} from", ""), fields.get(f"{verb} to", ""))
        added, deleted = "new file mode" in fields, "deleted file mode" in fields
        text = self.plain() if self.at_names() else None
        if not text and (
            not (added or deleted or verb or after)
            or (blobs and not _EMPTY_BLOBS.match(blobs))
            or fields.get("similarity index", "100%") != "100%"
        ):
            raise self.refuse("has no hunks after it, so the patch is cut off", at)
        # Names may hold spaces, so the other lines tell where the first name ends.
        splits = (
            (_unquoted(both[: space.start()]), _unquoted(both[space.end() :]))
            for space in re.finditer(" ", both)
        )
        pairs = [
            (a, b)
            for a, b in splits
            if not verb or (f"/{a}".endswith(f"/{moved[0]}") and f"/{b}".endswith(f"/{moved[1]}"))
            if text or verb or a.split("/")[-1] == b.split("/")[-1]
            if not text or (text.old, text.new) == (None if added else a, None if deleted else b)
        ]
        if not pairs or added + deleted + bool(verb) > 1:
            raise self.refuse("does not agree with the header lines after it", at)
        a, b = max(pairs, key=lambda pair: pair[0].split("/")[-1] == pair[1].split("/")[-1])
        return Change(
            line=at + 1,
            names=(a, b),
            old=None if added else a,
            new=None if deleted else b,
            hunks=text.hunks if text else [],
            commit=self.commit,
            verb=verb,
            mode=int(after, 8) if after and not (added and after == "100644") else None,
            was_link=before == "120000",
            git=True,
            no_prefix=(a, b) == moved if verb else a == b,
        )
