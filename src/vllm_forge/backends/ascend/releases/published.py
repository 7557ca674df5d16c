"""The plugin's published files: on the main index, on Huawei's, and on Huawei's variant index."""

from __future__ import annotations

from collections.abc import Iterable

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from vllm_forge.backends.ascend.schema import AscendTarget
from vllm_forge.context import Context
from vllm_forge.envs import uv
from vllm_forge.matrix.schema import Archive
from vllm_forge.network import indexes
from vllm_forge.sources import listing

NAME = "vllm-ascend"


def huaweis_index(ctx: Context) -> str | None:
    return uv.vendor_index(ctx, "ascend_index")


def sources(ctx: Context) -> set[Version]:
    """The releases that have a source archive on either index."""
    places = filter(None, (indexes.main_index(ctx.settings), huaweis_index(ctx)))
    files = (file for index in places for file in listing.files(ctx, index, NAME))
    return {file.version for file in files if file.name.endswith(".tar.gz") and not file.yanked}


def has_source(ctx: Context, version: str) -> bool:
    """Offline, only if it was fetched before."""
    if ctx.store.offline and not ctx.store.bundle:
        return listing.is_remembered(ctx, NAME, version)
    return Version(version) in sources(ctx)


def release(ctx: Context, version: str) -> tuple[Archive, list[Archive]]:
    """Its source, and its wheels on the main index."""
    return listing.published(ctx, NAME, version, lambda: huaweis_index(ctx))


def _fits(file: str, python: str, arch: str) -> bool:
    name, tags = "cp" + python.replace(".", ""), parse_wheel_filename(file)[3]
    return any(tag.interpreter == name and tag.platform.endswith(arch) for tag in tags)


def wheel(
    ctx: Context,
    target: AscendTarget,
    version: str,
    on_main: Iterable[Archive],
    python: str,
    arch: str,
) -> Archive | None:
    """A plain name means 910B. On the variant index, a name ends in the chip's label."""
    if target.has_plain_wheels and (
        found := next((w for w in on_main if _fits(w.file, python, arch)), None)
    ):
        return found
    index = huaweis_index(ctx)
    places = [(f"{index.rstrip('/')}/variant", target.image_word)] if index else []
    places += [(index, "")] if index and target.has_plain_wheels else []
    places += [("", "")] if ctx.store.bundle else []

    def suits(file: listing.Listed) -> bool:
        return (
            file.version == Version(version)
            and file.name.endswith(".whl")
            and _fits(file.name, python, arch)
        )

    key = [NAME, version, target.name, python, arch]
    return listing.first(ctx, key, NAME, places, suits) if places else None
