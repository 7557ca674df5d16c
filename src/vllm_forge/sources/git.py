"""The user's own git, with their settings, so that credentials and `insteadOf` rules apply."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.errors import DownloadError, HostError, RequestError
from vllm_forge.redaction import redact

AS_COMMITTED = (
    "-c",
    "core.autocrlf=false",
    "-c",
    "core.symlinks=true",
    "-c",
    "core.hooksPath=/dev/null",
)
_NO_UPKEEP = ("-c", "gc.auto=0", "-c", "maintenance.auto=false")  # it would outlive the run
_FETCH_ADVICE = "Check the address, the ref, and git's credentials and proxy settings."
_ADDRESS = re.compile(
    r"(?:git\+)?(?P<url>(?:(?:https?|ssh|git|file)://[^/]*/|\w[\w.-]*@[\w.-]+:)[^@]+)(?:@(?P<ref>.+))?"
)


@dataclass(frozen=True)
class Address:
    url: str
    ref: str

    @property
    def name(self) -> str:
        return re.split("[/:]", self.url.rstrip("/"))[-1]


def parse(text: str) -> Address | None:
    """URL@REF, as pip writes it."""
    if not (found := _ADDRESS.fullmatch(text)):
        return None
    ref = found["ref"] or "HEAD"
    if not re.fullmatch(r"\w[\w./+-]*", ref):
        raise RequestError(f"{redact(ref)!r} is not a branch, tag or commit.", "Write URL@REF.")
    if re.search(r"\.(tar\.\w+|tgz|zip)$", found["url"]):
        raise RequestError(f"{redact(text)} is an archive.", "Download it, and name the file.")
    return Address(found["url"], ref)


def command() -> str | None:
    return shutil.which("git", path=process.search_path())


def environment() -> dict[str, str]:
    theirs = ("GIT_CONFIG_", "GIT_SSL_CERT", "GIT_SSL_KEY", "GIT_SSH", "GIT_ASKPASS")
    env = process.environment(network=True, prefixes=(*theirs, "SSH_AUTH_SOCK", "XDG_CONFIG_HOME"))
    return env | {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}


def needed(for_what: str, advice: str = "") -> str:
    if not (git := command()):
        raise HostError(f"{for_what} needs git.", f"Install it. {advice}".strip())
    return git


def ask(repository: Path, *words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [needed(f"Reading {repository}"), "-C", repository, "-c", "core.fsmonitor=", *words],
        env=environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        check=False,
    )


def _listed(folder: Path, *words: str) -> list[str]:
    done = ask(folder, "ls-files", "-z", *words)
    if done.returncode:
        raise RequestError(f"git cannot read {folder}:\n{done.stderr.strip()}", "Correct that.")
    return list(filter(None, done.stdout.split("\0")))


def tracked_files(folder: Path) -> list[str]:
    return _listed(folder, "--cached", "--recurse-submodules")


def ignored_files(folder: Path) -> list[str]:
    """By any of git's settings. A folder that is ignored whole is listed once, with a slash."""
    return _listed(folder, "--others", "--ignored", "--exclude-standard", "--directory")


def not_checked_out(folder: Path) -> list[str]:
    """The files that a sparse checkout leaves out."""
    rows = ask(folder, "ls-files", "-z", "-t").stdout.split("\0")
    return [row[2:] for row in rows if row[:1] == "S" and not os.path.lexists(folder / row[2:])]


def commit_of(repository: Path, ref: str) -> str | None:
    return (
        ask(repository, "rev-parse", "-q", "--verify", f"{ref}^{{commit}}").stdout.strip() or None
    )


def is_clean(folder: Path, left_out: Iterable[str]) -> bool:
    """New files count, since they are built too, whatever the user's settings hide."""
    words = ("status", "--porcelain", "--untracked-files=all", "--ignore-submodules=none")
    done = ask(folder, *words, "--", ".", *(f":(exclude,literal){name}" for name in left_out))
    return not (done.returncode or done.stdout)


def update(ctx: Context, url: str, repository: Path, what: str, *wanted: str) -> None:
    """Fetch those refs and the tags into a bare copy."""
    shown, git = redact(url), needed("A git URL")
    if not url.startswith("file://"):
        ctx.store.need_network(f"{what} of {shown}")
    ctx.reporter.note(f"fetching {what} from {shown}")
    failure = Failure(DownloadError, f"Could not fetch {what} from {shown}.", _FETCH_ADVICE)
    ctx.run([git, "init", "--quiet", "--bare", repository], failure, env=environment())
    words = ("fetch", "--quiet", "--update-shallow", url, *wanted, "+refs/tags/*:refs/tags/*")
    ctx.run([git, *_NO_UPKEEP, *words], failure, env=environment(), cwd=repository)


def fetch(ctx: Context, address: Address) -> tuple[Path, str]:
    """A bare copy in the cache, with the history that leads to the tags, and the commit."""
    repository = ctx.store.place("repositories", shown := redact(address.url))
    is_commit = re.fullmatch(r"[0-9a-f]{7,40}", address.ref)
    local = address.ref if is_commit else f"refs/asked/{address.ref}/tip"
    with ctx.store.reusing(repository):
        known = repository.is_dir() and commit_of(repository, local)
        if not (known and (is_commit or ctx.store.offline)):
            wanted = "+refs/heads/*:refs/heads/*" if is_commit else f"+{address.ref}:{local}"
            update(ctx, address.url, repository, address.ref, wanted)
        if not (commit := commit_of(repository, local)):
            raise DownloadError(f"No branch or tag of {shown} holds {local}.", _FETCH_ADVICE)
    return repository, commit


def export(ctx: Context, repository: Path, commit: str, tree: Path) -> None:
    tree.mkdir()
    ctx.run(
        [needed("A git URL"), *AS_COMMITTED, "--work-tree", tree, "checkout", commit, "--", "."],
        Failure(HostError, f"git could not check out {commit}.", f"Delete {repository}."),
        env=environment() | {"GIT_INDEX_FILE": str(tree.with_name("index"))},
        cwd=repository,
    )
