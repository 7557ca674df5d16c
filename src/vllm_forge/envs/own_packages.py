"""--with and --constraint: the user's own packages and versions in a lock."""

from __future__ import annotations

import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from vllm_forge.context import Context
from vllm_forge.envs import uv
from vllm_forge.envs.python import Python
from vllm_forge.errors import DownloadError, RequestError
from vllm_forge.matrix.options import user_path
from vllm_forge.store.digest import file_sha256, value_sha256

_MAX_BYTES = 16 << 20
_UNSATISFIABLE = re.compile(r"No solution found|unsatisfiable|incompatible with the current")


@dataclass(frozen=True)
class OwnPackages:
    requirements: tuple[str, ...] = ()
    wheels: tuple[Path, ...] = ()
    """Our copies of the private wheels."""
    constraints: tuple[str, ...] = ()
    must_apply: tuple[str, ...] = ()
    """The constraints that were given one by one. A file may name packages that a lock lacks."""

    def __bool__(self) -> bool:
        return bool(self.requirements or self.wheels or self.constraints)

    @property
    def label(self) -> str:
        """What it adds to the name of a result's folder."""
        asked = [self.requirements, list(map(file_sha256, self.wheels)), self.constraints]
        return f"-with{value_sha256(asked)[:8]}" if self else ""


def _requirement(text: str, where: str) -> str:
    try:
        found = Requirement(text)
    except InvalidRequirement as error:
        advice = "Write a name with any versions, such as `aiohttp>=3.13`."
        raise RequestError(f"{where} is not a requirement: {text!r}.", advice) from error
    if found.url:
        advice = "Download the wheel, and give its file to --with."
        raise RequestError(f"{where} names {found.name} by an address.", advice)
    found.name = canonicalize_name(found.name)
    return str(found)


def lines(text: str) -> Iterator[str]:
    """Of a file of constraints, without comments and hashes."""
    for line in re.sub(r"\\\r?\n", " ", text).splitlines():
        if rest := re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip():
            yield rest


def _from_file(path: Path) -> list[str]:
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise RequestError(f"{path} is not a file of at most 16 MiB.", "Check --constraint.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
    return [_requirement(line, f"A line of {path}") for line in lines(text)]


def _wheel(ctx: Context, path: Path) -> Path:
    try:
        parse_wheel_filename(path.name)
    except InvalidWheelFilename as error:
        raise RequestError(
            f"{path} is not named like a wheel.", "Build it with `pip wheel`, and keep the name."
        ) from error
    if not zipfile.is_zipfile(path):
        raise RequestError(f"There is no whole wheel at {path}.", "Check --with.")
    key = [path.name, file_sha256(path)]
    return (
        ctx.store.entry("downloads", key, lambda out: shutil.copyfile(path, out / path.name))
        / path.name
    )


def _is_path(text: str, *endings: str) -> bool:
    return "://" not in text and ("/" in text or text.endswith(endings))


def read(ctx: Context) -> OwnPackages:
    added, given = ctx.settings.with_, ctx.settings.constraint
    paths = [text for text in added if _is_path(text, ".whl", ".tar.gz")]
    names = {_requirement(text, "--with") for text in added if text not in paths}
    wheels = sorted({_wheel(ctx, user_path(text)) for text in paths}, key=lambda path: path.name)
    files = [text for text in given if _is_path(text, ".txt", ".in") or Path(text).is_file()]
    single = {_requirement(text, "--constraint") for text in given if text not in files}
    every = single.union(*(_from_file(user_path(text)) for text in files))
    ctx.store.offer(wheels)
    return OwnPackages(
        tuple(sorted(names)), tuple(wheels), tuple(sorted(every)), tuple(sorted(single))
    )


def _check(own: OwnPackages, asked: Iterable[str], locked: dict[str, uv.Pin]) -> None:
    for each in map(Requirement, (*asked, *own.must_apply)):
        if canonicalize_name(each.name) not in locked and not each.marker:
            raise RequestError(
                f"`{each.name}` would not be in the lock, so asking for it would change nothing.",
                "Check its name. --constraint only moves a package that is there, and --with "
                "cannot add vLLM itself, or a package that this target leaves out.",
            )


def amend(
    ctx: Context,
    plain: str,
    requirements: Iterable[str],
    python: Python,
    platform: str,
    rules: uv.Rules,
) -> str:
    """The lock `plain`, which the other arguments gave, with as few changes as possible."""
    if not (own := read(ctx)):
        return plain
    private: dict[str, Path] = {parse_wheel_filename(path.name)[0]: path for path in own.wheels}
    asked = [*own.requirements, *(f"{name} @ {path.as_uri()}" for name, path in private.items())]
    rules = replace(rules, constraints=[*rules.constraints, *own.constraints])

    def make(out: Path) -> None:
        try:
            text = uv.resolve(ctx, [*requirements, *asked], python, platform, plain, rules)
        except DownloadError as error:
            if not _UNSATISFIABLE.search(error.message):
                raise
            raise RequestError(
                "--with or --constraint conflicts with the other requirements.\n"
                + error.message.partition("\n")[2],
                "Change that option. If vLLM itself pins the package, change its pin with --patch.",
            ) from error
        for name, pin in uv.pins(text).items():
            if name in private:  # by its hash alone, since a lock holds no address
                text = text.replace(pin.text, uv.pinned(private[name]))
        (out / "lock").write_text(text, encoding="utf-8")

    inputs = [plain, sorted(requirements), asked, rules, python.version, platform]
    lock = (ctx.store.entry("locks", inputs, make) / "lock").read_text(encoding="utf-8")
    _check(own, asked, uv.pins(lock))
    return lock
