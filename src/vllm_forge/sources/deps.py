"""The sources of the libraries that a build compiles too: from disk, or from their pins."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_forge.context import Context, Failure
from vllm_forge.errors import BuildError, DownloadError, RequestError
from vllm_forge.matrix.schema import GitPin, Pin, UrlPin
from vllm_forge.sources import archive, git, snapshot
from vllm_forge.sources.names import readable
from vllm_forge.sources.selection import Selection
from vllm_forge.sources.tree import Source
from vllm_forge.store.digest import file_sha256, value_sha256
from vllm_forge.store.download import download

_PROBE_SECONDS = 15


@dataclass(frozen=True)
class Dep:
    name: str
    pin: Pin
    path: Path | None = None
    """Where the user's own copy is."""
    sha256: str | None = None
    """Of that copy."""
    tree: Path | None = None
    """Our snapshot of that copy."""
    shipped: Path | None = None
    """The archive or the snapshot: whichever gives the same `sha256` on another machine."""

    @property
    def identity(self) -> str:
        return self.sha256 or (self.pin.commit if isinstance(self.pin, GitPin) else self.pin.sha256)

    @property
    def commit(self) -> str | None:
        return self.pin.commit if isinstance(self.pin, GitPin) and not self.path else None

    @property
    def bundle_name(self) -> str:
        return f"{self.name}.{self.identity}.tar"

    @property
    def other_ways(self) -> str:
        return f"Or pass --dep {self.name}=PATH."


def locate(ctx: Context, name: str, pin: Pin, path: Path | None) -> Dep:
    if path is None:
        return Dep(name, pin)
    shown, folder, packed = readable(path), path, None
    if not path.is_dir():
        if not path.is_file():
            raise RequestError(
                f"{shown} is neither a folder nor a tar or zip archive.",
                "Unpack it, and name the folder.",
            )
        packed = file_sha256(path)
        unpack = partial(archive.unpack, path, marker=pin.marker)
        made = ctx.store.entry("unpacked", [packed, pin.marker], lambda out: unpack(out / "tree"))
        folder = made / "tree"
    if not (folder / pin.marker).is_file():
        raise RequestError(
            f"{shown} is not the source of {name}: it has no {pin.marker}.",
            "Name the top folder of that source, or an archive of it.",
        )
    is_pinned = isinstance(pin, UrlPin) and packed == pin.sha256
    selection = None
    if not (packed and (is_pinned or archive.is_from_git(path))):
        is_checkout = not packed and (folder / ".git").exists() and bool(git.command())
        selection = Selection(folder, is_project=False, is_checkout=is_checkout)
    walk = snapshot.Walk(folder, shown, ctx.store.root, on_disk=not packed, selection=selection)
    tree, hashes = snapshot.take(ctx, walk)
    if packed and not (walk.ours or (selection and selection.ignored)):
        return Dep(name, pin, path, packed, tree, shipped=path)
    return Dep(name, pin, path, value_sha256(hashes), tree, shipped=tree)


def _bundled(ctx: Context, dep: Dep) -> str | None:
    return ctx.store.bundle.files.get(dep.bundle_name) if ctx.store.bundle else None


def is_at_hand(ctx: Context, dep: Dep) -> bool:
    return bool(dep.path or _bundled(ctx, dep) or ctx.store.has("deps", dep.identity))


def obstacle(ctx: Context, dep: Dep) -> str | None:
    """Why this machine cannot get the source, if it cannot."""
    if is_at_hand(ctx, dep) or not isinstance(dep.pin, GitPin):
        return None
    if ctx.store.offline:
        return f"{dep.name} is not at hand offline"
    if not (program := git.command()):
        return f"fetching {dep.name} needs git"
    try:
        subprocess.run(
            [program, "ls-remote", dep.pin.git, "HEAD"],
            env=git.environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.SubprocessError:
        return f"the repository of {dep.name} does not answer"
    return None


def _clone(ctx: Context, dep: Dep, pin: GitPin, tree: Path) -> None:
    """git checks all that it receives against the commit's hash."""
    ctx.store.need_network(f"the source of {dep.name}")
    program = git.needed(f"Fetching {dep.name}", dep.other_ways)
    failure = Failure(
        DownloadError,
        f"Could not fetch {dep.name} from {pin.git}.",
        f"Check the network and git's proxy settings. {dep.other_ways}",
    )
    ctx.reporter.note(f"fetching {dep.name} at {pin.commit[:12]}")
    tree.mkdir()
    for command in (
        ("init", "--quiet"),
        ("fetch", "--quiet", "--depth=1", pin.git, pin.commit),
        ("checkout", "--quiet", pin.commit),
    ):
        ctx.run([program, *git.AS_COMMITTED, *command], failure, env=git.environment(), cwd=tree)
    shutil.rmtree(tree / ".git")


def _download(ctx: Context, dep: Dep, pin: UrlPin) -> Path:
    name = pin.url.rpartition("/")[2]
    try:
        with ctx.reporter.bar(name, "bytes") as advance:
            return download(ctx.store, name, pin.sha256, lambda: pin.url, advance)
    except DownloadError as error:
        error.advice += f" {dep.other_ways}"
        raise


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (BuildError, DownloadError) as error:
        error.library = name
        raise


def fetch(ctx: Context, dep: Dep) -> Source:
    if dep.tree:
        return Source(dep.tree, dep.tree.name)

    def make(folder: Path) -> None:
        tree = folder / "tree"
        unpack = partial(archive.unpack, tree=tree, marker=dep.pin.marker)
        if sha256 := _bundled(ctx, dep):
            unpack(download(ctx.store, dep.bundle_name, sha256, str, lambda *_: None))
        elif isinstance(dep.pin, GitPin):
            _clone(ctx, dep, dep.pin, tree)
        else:
            unpack(_download(ctx, dep, dep.pin))

    with blaming(dep.name):
        return Source(ctx.store.entry("deps", dep.identity, make) / "tree", dep.identity)
