"""Which vllm-ascend is meant: its source, its published wheels and what it pins."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from vllm_forge.backends.ascend import pins
from vllm_forge.context import Context
from vllm_forge.errors import RequestError
from vllm_forge.matrix import ascend, catalog, stacks
from vllm_forge.matrix.ascend import AscendRequest
from vllm_forge.matrix.schema import Archive, Ascend, Pin, Stack
from vllm_forge.sources import archive, patches, tree
from vllm_forge.sources.patches import Patch
from vllm_forge.store.digest import file_sha256, tree_sha256

NAME = "vllm-ascend"


@dataclass(frozen=True)
class Origin:
    """A source archive of the index, or the user's own folder or archive."""

    name: str
    sha256: str
    archive: Archive | None = None
    path: Path | None = None

    def fetch(self, ctx: Context) -> tree.Source:
        path = archive.fetch(ctx, NAME, self.archive) if self.archive else self.path
        assert path is not None
        return tree.Source(path, self.sha256)


@dataclass(frozen=True)
class Plugin:
    origin: Origin
    patches: list[Patch]
    stack: Stack
    wheels: tuple[Archive, ...]
    deps: dict[str, Pin]
    listed: Ascend
    """Its own listed stack or the next one, whose glibc and tested pins it takes."""

    def wheel_for(self, python: str, arch: str) -> Archive | None:
        name = "cp" + python.replace(".", "")
        for wheel in self.wheels:
            tags = parse_wheel_filename(wheel.file)[3]
            if any(tag.interpreter == name and tag.platform.endswith(arch) for tag in tags):
                return wheel
        return None


def _own(path: Path) -> Origin:
    if path.is_dir() and (path / "vllm_ascend/__init__.py").is_file():
        return Origin(path.name, tree_sha256(path), path=path)
    if path.is_file() and path.suffix != ".whl" and archive.is_archive(path):
        return Origin(path.name, file_sha256(path), path=path)
    raise RequestError(
        f"{path} is not the source of {NAME}.",
        "Give --plugin the top folder of that source, or a tar or zip archive of it.",
    )


def settle(ctx: Context, request: AscendRequest) -> Plugin:
    """Only a listed release without patches is settled without its source."""
    asked, wheels = request.plugin, []
    changes = [patches.read(path, "user") for path in request.plugin_patches]
    if isinstance(asked, Path):
        origin = _own(asked)
    else:
        if isinstance(asked, Ascend):
            source, wheels = asked.source, list(asked.wheels)
        else:
            source, wheels = archive.published(ctx, NAME, str(asked))
        origin = Origin(source.file, source.sha256, source)
    if isinstance(asked, Ascend) and not changes:
        return Plugin(origin, changes, asked.stack, asked.wheels, asked.deps, asked)
    source_tree = tree.prepare(ctx, origin.fetch(ctx), changes).path
    stack = pins.read(source_tree)
    ascend.refuse_if_too_old(NAME, Version(stack.plugin))
    ascend.match(request, stack)
    ctx.reporter.note(f"the plugin's source pins {stacks.describe(stack)}")
    later = (each for each in catalog.stacks() if Version(each.stack.vllm) >= Version(stack.vllm))
    listed = next(later, catalog.stacks()[-1])
    return Plugin(origin, changes, stack, tuple(wheels), pins.third_party(source_tree), listed)
