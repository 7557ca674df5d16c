"""Time the README's quick build, with every check, for several installations of vllm-forge."""

from __future__ import annotations

import argparse
import json
import os
import shutil
from pathlib import Path

from benchmarks.meter import measure
from vllm_forge import settings
from vllm_forge.cli.terminal import duration

_OPTIONS = ("--target", "cpu-x86", "--isa", "avx2")


def _run(program: Path, task: str, folder: Path) -> float:
    """In a cache that has only the downloads of the usual one."""
    cache, downloads = folder / "cache", settings.load({}).cache
    for made in (cache, folder / "dist"):
        shutil.rmtree(made, ignore_errors=True)
    cache.mkdir(parents=True)
    for name in ("downloads", "uv"):
        (cache / name).symlink_to(downloads / name)
    env = os.environ | {"VLLM_FORGE_CACHE": str(cache)}
    seconds = measure([program, task, *_OPTIONS], folder / f"{task}.log", env, folder).seconds
    shutil.rmtree(cache)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quick", description=__doc__)
    parser.add_argument("folder", type=Path, help="for about 10 GB")
    parser.add_argument("programs", type=Path, nargs="+", help="each one's bin/vllm-forge")
    parser.add_argument("--downloaded", action="store_true", help="skip the untimed downloads")
    given = parser.parse_args()
    for number, program in enumerate(map(Path.absolute, given.programs)):
        folder = given.folder.resolve() / f"quick-{number}"
        if not given.downloaded:
            _run(program, "env", folder)
        seconds = _run(program, "build", folder)
        (manifest,) = folder.glob("dist/*/*/manifest.json")
        print(program, duration(seconds), json.loads(manifest.read_bytes())["timings"], flush=True)


if __name__ == "__main__":
    main()
