"""The sources of the libraries that a build compiles too: from disk, or from their pins."""

from __future__ import annotations

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.errors import DownloadError, HostError, RequestError
from vllm_forge.matrix.schema import GitPin, Pin, UrlPin
from vllm_forge.sources import archive
from vllm_forge.sources.tree import Source
from vllm_forge.store.digest import file_sha256, tree_sha256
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

    @property
    def identity(self) -> str:
        return self.sha256 or (self.pin.commit if isinstance(self.pin, GitPin) else self.pin.sha256)

    @property
    def commit(self) -> str | None:
        return self.pin.commit if isinstance(self.pin, GitPin) and not self.path else None

    @property
    def other_ways(self) -> str:
        return f"Or pass --dep {self.name}=PATH."


def settle(name: str, pin: Pin, path: Path | None) -> Dep:
    if path is None:
        return Dep(name, pin)
    if path.is_dir():
        _recognise(Dep(name, pin, path), path)
        return Dep(name, pin, path, tree_sha256(path))
    if not archive.is_archive(path):
        raise RequestError(
            f"{path} is neither a folder nor a tar or zip archive.",
            "Unpack it, and name the folder.",
        )
    return Dep(name, pin, path, file_sha256(path))


def _recognise(dep: Dep, tree: Path) -> None:
    if not (tree / dep.pin.marker).is_file():
        raise RequestError(
            f"{dep.path} is not the source of {dep.name}: it has no {dep.pin.marker}.",
            "Name the top folder of that source, or an archive of it.",
        )


def _git() -> str | None:
    return shutil.which("git", path=process.search_path())


def _git_environment() -> dict[str, str]:
    """The user's git settings apply, so `url.<mirror>.insteadOf` redirects a pin."""
    theirs = ("GIT_CONFIG_", "GIT_SSL_", "GIT_SSH", "SSH_AUTH_SOCK", "XDG_CONFIG_HOME")
    return process.environment(network=True, prefixes=theirs) | {"GIT_TERMINAL_PROMPT": "0"}


def is_at_hand(ctx: Context, dep: Dep) -> bool:
    return dep.path is not None or ctx.store.has("deps", dep.identity)


def obstacle(ctx: Context, dep: Dep) -> str | None:
    """Why this machine cannot get the source, if it cannot."""
    if is_at_hand(ctx, dep) or not isinstance(dep.pin, GitPin):
        return None
    if not (git := _git()):
        return f"fetching {dep.name} needs git"
    try:
        subprocess.run(
            [git, "ls-remote", dep.pin.git, "HEAD"],
            env=_git_environment(),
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
    if not (git := _git()):
        raise HostError(f"Fetching {dep.name} needs git.", f"Install it. {dep.other_ways}")
    failure = Failure(
        DownloadError,
        f"Could not fetch {dep.name} from {pin.git}.",
        f"Check the network and git's proxy settings. {dep.other_ways}",
    )
    ctx.reporter.note(f"fetching {dep.name} at {pin.commit[:12]}")
    tree.mkdir()
    as_committed = ("-c", "core.autocrlf=false", "-c", "core.hooksPath=/dev/null")
    for command in (
        ("init", "--quiet"),
        ("fetch", "--quiet", "--depth=1", pin.git, pin.commit),
        ("checkout", "--quiet", pin.commit),
    ):
        ctx.run([git, *as_committed, *command], failure, env=_git_environment(), cwd=tree)
    shutil.rmtree(tree / ".git")


def _download(ctx: Context, dep: Dep, pin: UrlPin) -> Path:
    name = pin.url.rpartition("/")[2]
    try:
        with ctx.reporter.bar(name, "bytes") as advance:
            return download(ctx.store, name, pin.sha256, lambda: pin.url, advance)
    except DownloadError as error:
        error.advice += f" {dep.other_ways}"
        raise


def fetch(ctx: Context, dep: Dep) -> Source:
    """The tree may be the user's own folder, so it is only ever read."""
    if dep.path and dep.path.is_dir():
        return Source(dep.path, dep.identity)

    def make(folder: Path) -> None:
        if dep.path:
            archive.unpack(dep.path, folder / "tree")
            _recognise(dep, folder / "tree")
        elif isinstance(dep.pin, GitPin):
            _clone(ctx, dep, dep.pin, folder / "tree")
        else:
            archive.unpack(_download(ctx, dep, dep.pin), folder / "tree")

    return Source(ctx.store.entry("deps", dep.identity, make) / "tree", dep.identity)
