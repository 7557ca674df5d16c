"""Memory that a worker can use, and that vLLM overlooks. Added to vLLM by vllm-forge."""

import re
from collections.abc import Callable
from pathlib import Path

NODES = Path("/sys/devices/system/node")
CGROUP = Path("/sys/fs/cgroup")


def _text(path: Path) -> str:
    return path.read_text().strip() if path.is_file() else ""


def page_cache() -> int:
    """Of this container, in either version of cgroups. The kernel gives it up when it must."""
    old, new = _text(CGROUP / "memory/memory.stat"), _text(CGROUP / "memory.stat")
    return sum(map(int, re.findall(r"(?m)^total_(?:in)?active_file (\d+)", old))) + sum(
        map(int, re.findall(r"(?m)^(?:in)?active_file (\d+)", new))
    )


def _other_parts(node: int) -> list[int]:
    """The other nodes that list the same cores."""
    own = _text(NODES / f"node{node}/cpulist")
    same = (each.parent for each in NODES.glob("node*/cpulist") if own and _text(each) == own)
    return sorted({int(each.name[4:]) for each in same} - {node})


def on_other_parts(node: int, key: str) -> int:
    texts = "\n".join(_text(NODES / f"node{other}/meminfo") for other in _other_parts(node))
    return 1024 * sum(map(int, re.findall(rf" {re.escape(key)}: +(\d+)", texts)))


def with_all_parts(bind: Callable[[list[int]], None]) -> Callable[[list[int]], None]:
    return lambda nodes: bind([part for node in nodes for part in (node, *_other_parts(node))])
