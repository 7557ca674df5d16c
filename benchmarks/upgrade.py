"""Time a fresh `install` against `install --upgrade`, with every download in the cache."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def _seconds(*words: str | Path) -> float:
    began = time.monotonic()
    argv = [sys.executable, "-m", "vllm_forge", "install", *words]
    subprocess.run(argv, check=True, stdout=sys.stderr)
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.upgrade", description=__doc__)
    parser.add_argument("old", type=Path, help="a result that has been installed before")
    parser.add_argument("new", type=Path, help="another result")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.old.parent) as folder:
        prefix = f"--prefix={folder}"
        fresh = _seconds(given.old, prefix)
        print(f"A fresh installation: {fresh:.1f} s")
        for name, result in (("An upgrade", given.new), ("Going back", given.old)):
            taken = _seconds(result, prefix, "--upgrade")
            print(f"{name}: {taken:.1f} s, {taken / fresh:.0%} of that")


if __name__ == "__main__":
    main()
