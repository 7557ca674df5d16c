"""The Ascend chips of this machine, from `npu-smi info`."""

from __future__ import annotations

import re
import shutil
import subprocess
from dataclasses import dataclass
from itertools import pairwise

from vllm_forge import process

_CARD = re.compile(r"\|\s*(\d{1,9})(?:\s*\|\s*|\s+)([^\s|]+)\s*\|\s*([A-Za-z]+)\s*\|", re.ASCII)
_CHIP = re.compile(r"\|\s*(\d{1,9})?[\s\d]*\|[^|]*\|.*?(\d{1,9})\s*/\s*(\d{1,9})\s*\|", re.ASCII)


@dataclass(frozen=True)
class Npu:
    card: int
    """Need not start at 0, and repeats on cards with two chips."""
    chip: int
    name: str
    health: str
    memory_mib: int
    used_mib: int = 0


def parse(text: str) -> list[Npu]:
    """Each chip has two rows. The last figures of the second are its memory: HBM, if it has any.

    On a 950, the name has a column of its own, and the second row has no number for the chip.
    """
    rows = pairwise(line.strip() for line in text.splitlines() if line.strip())
    pairs = ((_CARD.match(first), _CHIP.fullmatch(second)) for first, second in rows)
    return [
        Npu(int(card[1]), int(chip[1] or 0), card[2], card[3], int(chip[3]), int(chip[2]))
        for card, chip in pairs
        if card and chip
    ]


def probe() -> list[Npu]:
    """Empty where npu-smi is missing or fails, as it does in a container without the devices."""
    path = f"{process.search_path()}:/usr/local/sbin:/usr/local/bin"
    if not (tool := shutil.which("npu-smi", path=path)):
        return []
    try:
        done = subprocess.run(
            [tool, "info"],
            env=process.environment(prefixes=("LD_LIBRARY_PATH",)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=60,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return parse(done.stdout)
