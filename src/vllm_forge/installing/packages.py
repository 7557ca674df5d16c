"""packages.json: all that an environment needs beside vLLM's own wheels, with its extras."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from vllm_forge.context import Context
from vllm_forge.envs import extras, uv
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.envs.python import Python
from vllm_forge.errors import RequestError, first_problem
from vllm_forge.installing import rust_frontend
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, Platform
from vllm_forge.wheels.artifact import Artifact

FILE_NAME = "packages.json"


class Packages(Data):
    schema_version: Literal[1] = 1
    arch: str
    python: str
    lock_glibc: str
    cxx_compiler: bool
    """Whether our GCC goes into the environment."""
    lock: str
    """The result's."""
    extras: dict[str, tuple[str, ...]] = {}
    """The requirements of each."""
    extras_lock: str = ""
    result: str | None = None
    """The folder or the address that it was installed from. None in an image."""

    @property
    def pins(self) -> dict[str, uv.Pin]:
        return uv.pins(self.lock) | uv.pins(self.extras_lock)

    @property
    def platform(self) -> Platform:
        return catalog.platforms()[self.arch].with_lock_for(self.lock_glibc)


def read(folder: Path) -> Packages | None:
    try:
        return Packages.model_validate_json((folder / FILE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        raise RequestError(
            f"Cannot read {folder / FILE_NAME}: {first_problem(error)}.",
            "If a later vllm-forge wrote it, upgrade this one. Otherwise delete it, and name your "
            "extras again.",
        ) from error


def of(
    ctx: Context,
    artifact: Artifact,
    our_compiler: bool,
    python: Callable[[], Python],
    earlier: Packages | None = None,
) -> Packages:
    """With the extras of --extra, and those of `earlier`. Only new ones need the network."""
    record = artifact.record
    assert record is not None
    needs, wheel = record.requires, artifact.wheels[0]
    ctx.store.offer(artifact.private_wheels)
    if artifact.lock != artifact.stored_lock:
        ctx.reporter.warn(
            "the lock pins a second vLLM, which is skipped; "
            "build the result again to be rid of the packages that came with it"
        )
    plain = Packages(
        arch=record.arch,
        python=needs.python,
        lock_glibc=needs.lock_glibc,
        cxx_compiler=needs.cxx_compiler and our_compiler,
        lock=artifact.lock,
    )
    offered = extras.offered(wheel.metadata, record.links, needs.python, record.arch)
    is_changed = record.git or any(patch.origin == "user" for patch in record.patches)
    is_changed = is_changed or record.inputs["source"].file != f"vllm-{record.vllm}.tar.gz"
    if not is_changed:
        offered[rust_frontend.NAME] = (f"{rust_frontend.PACKAGE}=={record.vllm}",)
    elif rust_frontend.NAME in ctx.settings.extras:
        raise RequestError(
            "Upstream's Rust front end would run in place of code that you may have changed.",
            f"Leave out --extra {rust_frontend.NAME}, or use a result of the unchanged release.",
        )
    wanted = extras.choose(ctx.settings.extras, offered)
    for name in earlier.extras if earlier else ():
        if name in offered:
            wanted[name] = offered[name]
        else:
            ctx.reporter.warn(f"leaving out the extra `{name}`, which this result does not have")
    then = earlier.extras_lock if earlier else ""
    found = plain.model_copy(update={"extras": dict(sorted(wanted.items())), "extras_lock": then})
    if earlier and found == earlier.model_copy(update={"result": None}):
        return found
    if not wanted:
        return plain
    own = [OwnWheel.of(each.metadata) for each in artifact.wheels]
    lock = ""
    if wanted.pop(rust_frontend.NAME, None):
        lock = uv.pinned(rust_frontend.wheel(ctx, record.vllm, record.arch))
    if wanted:
        lock += extras.lock(ctx, wanted, plain.lock, python(), plain.platform, then, own=own)
    return found.model_copy(update={"extras_lock": lock})
