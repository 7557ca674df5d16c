"""The options that every target reads alike."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from packaging.version import Version

from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.store.digest import value_sha256


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def glibc(text: str, target: str, oldest: str) -> Version:
    if not re.fullmatch(r"2\.[0-9]{1,3}", text) or Version(text) < Version(oldest):
        raise RequestError(
            f"{text!r} is not a glibc that {target} supports.",
            f"Give {oldest} or a later one, as `ldd --version` prints it.",
        )
    return Version(text)


def own_label(local_version: str | None, changes: Collection[str]) -> list[str]:
    """The word, if any, that a version gets for the user's changes, given as hashes in order."""
    if local_version:
        return [local_version]
    # The letter keeps a hash of digits alone from being read as a number and losing its zeros.
    return ["p" + value_sha256(list(changes))[:8]] if changes else []


def deps(texts: tuple[str, ...], target: str, known: Collection[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for text in texts:
        name, _, given = text.partition("=")
        if not known:
            raise RequestError(f"{target} builds no library from source.", "Leave out --dep.")
        if name not in known or not given:
            raise invalid_choice("--dep", text, (f"{name}=PATH" for name in known))
        if name in found:
            raise RequestError(f"--dep {name} is given twice.", "Keep one.")
        found[name] = user_path(given)
        if not found[name].exists():
            raise RequestError(f"There is nothing at {found[name]}.", f"Check --dep {name}.")
    return found


def patch_files(paths: tuple[Path, ...], option: str = "--patch") -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            found = sorted(file for file in path.iterdir() if file.suffix in (".patch", ".diff"))
            if not found:
                raise RequestError(f"{path} holds no .patch or .diff file.", f"Check {option}.")
            yield from found
        elif path.is_file():
            yield path
        else:
            raise RequestError(f"There is no patch at {path}.", f"Check {option}.")


def local_version(text: str | None, taken: Collection[str] = ()) -> str | None:
    """`taken` holds the words by which a version says what its wheel is."""
    if text is None:
        return None
    if not re.fullmatch(r"[A-Za-z0-9]{1,40}([._-][A-Za-z0-9]{1,40}){0,7}", text):
        raise RequestError(
            f"{text!r} cannot be part of a version.",
            "Use letters and digits with dots between them, such as acme.3.",
        )
    label = Version(f"0+{text}").local or ""
    if label.split(".")[0] in taken:
        raise RequestError(
            f"--local-version {text} starts with a word that has a fixed meaning in our versions.",
            f"Start it with a word other than {', '.join(sorted(taken))}.",
        )
    return label


def result_folder(version: str, build: int | None, arch: str, **choices: tuple[str, str]) -> str:
    """Only the same request gives the same name. Each choice comes with its usual value."""
    unusual = (
        name + own.replace(".", "") for name, (own, usual) in choices.items() if own != usual
    )
    return "-".join(filter(None, [version, str(build or ""), arch, *unusual]))
