"""Run the setup.py of the present folder as the target would, and write down what it builds.

ask_setup.py ARCH CPU_FLAGS ANSWER COMMAND...

Nothing is compiled: we listen to what its `build_ext` asks of CMake.
"""

import json
import platform
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch


def _values(option: str, calls: list[list[str]]) -> list[str]:
    """CMake takes `--option=a`, `--option a` and `--option a b`."""
    found, follows = [], False
    for call in calls:
        for word in call:
            if word.startswith(f"{option}="):
                found.append(word.partition("=")[2])
            elif word.startswith("-"):
                follows = word == option
            elif follows:
                found.append(word)
        follows = False
    return found


def _cmake_calls(distribution: Any, extension: Any) -> list[list[str]]:
    calls, start = [], subprocess.Popen

    def listen(argv: Any, *more: Any, **options: Any) -> Any:
        if Path(argv[0]).name == "cmake" and "--version" not in argv:
            calls.append([str(word) for word in argv[1:]])
            argv = ["true"]
        return start(argv, *more, **options)

    command = distribution.get_command_obj("build_ext")
    command.ensure_finalized()
    command.extensions = [extension]
    with patch("subprocess.Popen", listen):
        command.build_extensions()
    return calls


def _extension(distribution: Any, extension: Any) -> dict[str, Any]:
    """It has no targets unless the CMake project at the top of the source builds it."""
    top = Path(getattr(extension, "cmake_lists_dir", ".")).resolve() == Path.cwd()
    calls = _cmake_calls(distribution, extension) if top and not extension.sources else []
    return {
        "name": extension.name,
        "optional": bool(extension.optional),
        "targets": _values("--target", calls),
        "components": _values("--component", calls),
        "defines": [word[2:] for call in calls for word in call if word.startswith("-D")],
    }


def main(arch: str, cpu_flags: str, answer: str, *commands: str) -> None:
    setuptools: Any = import_module("setuptools")
    setup, made = setuptools.setup, []
    setuptools.setup = lambda **given: made.append(setup(**{"data_files": []} | given))
    import_module("torch").cpu.get_capabilities = lambda: dict.fromkeys(cpu_flags.split(), True)
    sys.argv, sys.path[0] = ["setup.py", "-q", *commands], str(Path.cwd())
    with patch.object(platform, "machine", lambda: arch or platform.uname().machine):
        runpy.run_path(str(Path("setup.py").resolve()), run_name="__main__")
        (distribution,) = made
        extensions = [_extension(distribution, each) for each in distribution.ext_modules or ()]
    rust = {
        name: bool(each.optional)
        for each in getattr(distribution, "rust_extensions", None) or ()
        for name in each.target.values()
    }
    Path(answer).write_text(json.dumps({"extensions": extensions, "rust": rust}), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
