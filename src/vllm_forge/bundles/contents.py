"""bundle.json, and opening a bundle for a run."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, StringConstraints, ValidationError

from vllm_forge.context import Context
from vllm_forge.errors import HostError, RequestError, first_problem
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, Sha256
from vllm_forge.settings import FLAGS, Settings
from vllm_forge.sources import archive
from vllm_forge.store.cache import BundleFiles

FILE_NAME = "bundle.json"
FILES = "files"
LOCKS = "toolkit/vllm_forge/_data/build_matrix/locks"
MAX_GIB = 32
HERE = "{bundle}/"
"""In an option's value, the bundle's own folder."""

OPTIONS = {name for name, each in FLAGS.items() if "bundle" in each.tasks.split()} - {
    "mirror",
    "out",
}


def _known(option: str) -> str:
    if option not in OPTIONS:
        raise ValueError("Input should be an option of `bundle`")
    return option


class Contents(Data):
    schema_version: Literal[1] = 1
    forge_version: str
    arch: str
    """Of the machine that it builds on."""
    options: dict[Annotated[str, AfterValidator(_known)], str | list[str]]
    """Those that it was made with. They are the defaults of a build from it."""
    files: dict[Annotated[str, StringConstraints(pattern=r"^[^/\x00]+$")], Sha256]
    lock: str
    not_included: tuple[str, ...]


def read(folder: Path, shown: Path) -> Contents:
    if not (folder / FILE_NAME).is_file():
        raise RequestError(f"{shown} is not a bundle: it has no {FILE_NAME}.", "Check --bundle.")
    try:
        return Contents.model_validate_json((folder / FILE_NAME).read_bytes())
    except ValidationError as error:
        raise RequestError(
            f"Cannot read {FILE_NAME} in {shown}: {first_problem(error)}.",
            "Copy the bundle again. If a later vllm-forge wrote it, use its own launcher.",
        ) from error


def _unpacked(ctx: Context, path: Path) -> Path:
    if path.is_dir():
        return path
    if not path.is_file():
        raise RequestError(f"{path} is not a bundle.", "Name what `bundle` wrote.")

    def make(out: Path) -> None:
        ctx.reporter.note(f"unpacking {path.name}")
        archive.unpack(path, out / "tree", MAX_GIB)
        read(out / "tree", path)

    # Each file in it is checked by hash when it is used, so the archive's own date will do here.
    identity = [path.resolve(), path.stat().st_size, path.stat().st_mtime_ns]
    return ctx.store.entry("bundles", identity, make) / "tree"


def use(ctx: Context) -> Context:
    """If --bundle is given, this run takes everything from it and nothing from the network.

    In the context that is returned, the bundle's options are the defaults.
    """
    if not (path := ctx.settings.bundle):
        return ctx
    folder = _unpacked(ctx, path)
    contents = read(folder, path)
    if contents.arch != ctx.host.arch:
        raise HostError(
            f"{path} is for an {contents.arch} machine, and this is {ctx.host.arch}.",
            f"Make one with `bundle --arch {ctx.host.arch}`.",
        )
    ctx.store.offline = True
    ctx.store.bundle = BundleFiles(folder / FILES, contents.files, contents.lock)
    catalog.prefer_locks(folder / LOCKS)
    defaults: dict[str, Any] = {
        name: value.replace(HERE, f"{folder}/")
        if isinstance(value, str)
        else [item.replace(HERE, f"{folder}/") for item in value]
        for name, value in contents.options.items()
    }
    given = ctx.settings.model_dump(exclude_unset=True)
    return ctx.with_settings(Settings.model_validate(defaults | given))
