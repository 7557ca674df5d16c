"""Find the root cause in a log, without holding the log in memory.

`skim` passes over what cannot matter, `lines` takes the prefixes off, `records` groups the lines
into messages, and `findings` picks the root error and explains it by the data in `rules`.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import TextIO

from vllm_forge.diagnose import lines, records, rules, skim
from vllm_forge.diagnose.findings import SHOWN, Finding, Judge

__all__ = ["Finding", "first_error", "scan"]

_FALLBACK_LINES = 8


def scan(log: TextIO) -> list[Finding]:
    """The root cause, or the root error if its cause is not known, and then any remarks."""
    judge = Judge()
    reader, nothing = records.Reader(judge.add), skim.LineHints()
    for block, hints in skim.worth_reading(lines.blocks(log)):
        for number, text, cut in block.lines():
            signs, notable = hints.get(rules.letters(text), nothing)
            for sign in signs:
                if found := sign.search(text):
                    judge.signs[sign.name].append((number, found[0][: 20 * SHOWN]))
            notable = notable or records.has_error_sign(text)
            if notable or number <= reader.busy_until:
                for line in lines.parse(number, text, cut):
                    reader.add(line, notable)
    reader.close()
    return judge.findings()


def first_error(output: Sequence[str]) -> Finding:
    """Why a child failed: the root cause, or else the end of its output."""
    for finding in scan(io.StringIO("\n".join(output)))[:1]:
        if (rule := finding.rule) and rule.level != "remark":
            if rule.possibly and not rule.blames:  # its fix is shown without its cause
                rule = rule.model_copy(update={"fix": f"{rule.cause} {rule.fix}"})
            shown = finding.evidence if rule.possibly else ()
            return replace(finding, rule=rule, excerpt="\n".join((finding.excerpt, *shown)))
    said = [lines.plain(line)[:SHOWN] for line in output if line.strip()]
    return Finding(None, "\n".join(said[-_FALLBACK_LINES:]))
