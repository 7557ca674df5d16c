"""Turn pull requests into patches that hold their own change, and fit the source exactly."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_forge.context import Context
from vllm_forge.errors import BuildError, DownloadError, HostError, RequestError
from vllm_forge.redaction import redact
from vllm_forge.sources import git, patches, tree
from vllm_forge.sources.names import readable
from vllm_forge.sources.origin import Origin
from vllm_forge.store.digest import value_sha256
from vllm_forge.store.download import download
from vllm_forge.store.sync import sync

_OPTIONS = {"vllm": ("pr", "vllm_repository"), "vllm-ascend": ("plugin_pr", "plugin_repository")}
_DEFAULT, _RELEASES = "refs/asked/HEAD/tip", "refs/heads/release"
_NEVER_BUILT = ("docs/", "examples/", "tests/", "benchmarks/")


@dataclass(frozen=True)
class _Repository:
    path: Path

    def lines(self, *words: str) -> list[str]:
        return git.ask(self.path, *words).stdout.split()

    def holds(self, tip: str, commit: str) -> bool:
        return not git.ask(self.path, "merge-base", "--is-ancestor", commit, tip).returncode

    def before_merge(self, tip: str, head: str) -> str | None:
        """The branch as it was before `head` came into it. None if no merge commit tells."""
        if not self.holds(tip, head):
            return tip
        later = set(self.lines("rev-list", "--ancestry-path", f"{head}..{tip}"))
        merges = [
            c for c in self.lines("rev-list", "--first-parent", tip, f"^{head}") if c in later
        ]
        before = git.commit_of(self.path, f"{merges[-1]}^") if merges else None
        return None if before == head else before

    def start(self, number: str, head: str) -> str | None:
        """Where its own commits start. For an open one, GitHub's trial merge names its branch."""
        trial = git.commit_of(self.path, f"refs/pull/{number}/merge^")
        branches = self.lines(
            "for-each-ref", "--format=%(objectname)", f"{_RELEASES}*", f"{_RELEASES}*/**"
        )
        default, *others = (
            self.before_merge(tip, head) for tip in ([trial] if trial else [_DEFAULT, *branches])
        )
        found = self.lines("merge-base", head, default, *filter(None, others)) if default else []
        return next(iter(found), None)

    def has_merged(self, tip: str, number: str, head: str) -> bool:
        """A squashed one is known by the number at the end of its subject."""
        log = git.ask(self.path, "log", "--format=%s", "-E", f"--grep=#{number}([^0-9]|$)", tip)
        subjects = log.stdout.lower().splitlines()
        if any(
            "revert" in subject and not subject.endswith(f"(#{number})") for subject in subjects
        ):
            return False
        return self.holds(tip, head) or any(each.endswith(f"(#{number})") for each in subjects)


def _head(ctx: Context, url: str, repository: Path, number: str, pin: str) -> str:
    ref, shown = f"refs/pull/{number}", redact(url)
    fetch = partial(git.update, ctx, url, repository, f"pull request {number}")
    known = repository.is_dir() and git.commit_of(repository, f"{ref}/head")
    if not (known and (ctx.store.offline or (pin and git.commit_of(repository, pin)))):
        fetch("--prune", f"+{ref}/*:{ref}/*", f"+HEAD:{_DEFAULT}", f"+{_RELEASES}*:{_RELEASES}*")
    if not (head := git.commit_of(repository, f"{ref}/head")):
        raise DownloadError(f"{shown} has no pull request {number}.", "Check the number.")
    if head.startswith(pin):
        return head
    if not git.commit_of(repository, pin) and len(pin) == len(head):
        try:  # a host may still have a commit that was replaced by a forced push
            fetch(f"+{pin}:refs/pinned/{pin}")
        except DownloadError:
            ctx.log.mark_recovered()
    if not (pinned := git.commit_of(repository, pin)):
        raise DownloadError(
            f"Pull request {number} no longer has the commit {pin}. It is now at {head}.",
            "Read its new code, and pin that commit.",
        )
    ctx.reporter.note(f"pull request {number} has moved on to {head}")
    return pinned


def _merge(
    ctx: Context, repository: Path, start: str, head: str, source: Path
) -> bytes | list[str]:
    """The change from `start` to `head` as a diff of `source`, or the files that conflict."""
    with ctx.store.scratch() as work:
        (work / "tree").mkdir()
        env = git.environment() | {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
        env |= {"GIT_DIR": str(repository), "GIT_WORK_TREE": ".", "GIT_INDEX_FILE": f"{work}/index"}

        def run(*words: str, given: bytes = b"", may_fail: bool = False) -> bytes:
            argv = [git.needed("A pull request"), *git.AS_COMMITTED, *words]
            done = subprocess.run(
                argv, input=given, env=env, cwd=work / "tree", capture_output=True, check=False
            )
            if done.returncode > may_fail:
                raise HostError(f"git {words[0]} failed: {done.stderr!r}", f"Delete {repository}.")
            return done.stdout

        def names(listed: bytes) -> list[str]:
            return listed.decode(errors="surrogateescape").split("\0")[:-1]

        # Our side of the merge is `start`, with the source's own state of each changed file.
        changed = run("diff", "--name-only", "--no-renames", "-z", start, head)
        for name in names(changed):
            if ".." not in Path(name).parts and (source / name).is_file():
                (work / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, work / "tree" / name, follow_symlinks=False)
        run("read-tree", start)
        run("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=changed)
        ours = run("write-tree").decode().strip()
        run("merge-recursive", start, "--", ours, head, may_fail=True)
        if conflicts := names(
            run("diff", "--cached", "--name-only", "--diff-filter=U", "-z", ours)
        ):
            return conflicts
        counts = names(run("diff", "--cached", "--numstat", "--no-renames", "-z", ours))
        binary = [row[4:] for row in counts if row.startswith("-\t-\t")]
        if unused := [name for name in binary if name.startswith(_NEVER_BUILT)]:
            ctx.reporter.note(f"leaving out {readable(', '.join(unused))}, which is not text")
        left_out = (f":(exclude,literal){name}" for name in unused)
        return run("diff", "--cached", "--no-renames", "-U8", ours, "--", ":/", *left_out)


def _write(
    ctx: Context,
    origin: Origin,
    earlier: Sequence[Path],
    repository: _Repository,
    number: str,
    head: str,
    path: Path,
) -> None:
    """The file is empty if the source already has the change."""
    path.touch()
    release = origin.version or origin.name.removesuffix(".tar.gz").rpartition("-")[2]
    own = (
        origin.revision
        and origin.revision.clean
        and git.commit_of(repository.path, origin.revision.commit)
    )
    tip = own or git.commit_of(repository.path, f"refs/tags/v{release}")
    is_merged = bool(tip and repository.has_merged(tip, number, head))
    if is_merged and (own or origin.archive):  # a fork may have undone it, so its files decide
        return
    if not (start := repository.start(number, head)):
        raise RequestError(
            f"git cannot tell which commits belong to pull request {number}.",
            "Save its change as a patch, and give that to --patch.",
        )
    source = tree.unpacked(ctx, origin.fetch(ctx))
    with ctx.store.scratch() as scratch:
        if earlier:
            sync(source, source := scratch / "tree")
            tree.change(source, tree.series(earlier, ()), None, None)
        merged = _merge(ctx, repository.path, start, head, source)
    if isinstance(merged, bytes):
        path.write_bytes(merged and patches.PULL.format(number, head).encode() + b"\n\n" + merged)
    elif not is_merged:
        others = " and the pull requests before it" if earlier else ""
        raise BuildError(
            f"Pull request {number} conflicts with {origin.name}{others} "
            f"in: {readable(', '.join(merged))}.",
            "Name the pull requests that it builds on before it. Or merge it yourself, and build "
            "that with --source.",
        )


def _one(
    ctx: Context, origin: Origin, earlier: Sequence[Path], url: str, number: str, pin: str
) -> tuple[str, Path]:
    onto = value_sha256([origin.sha256, [path.name for path in earlier]])[:12]
    if bundle := ctx.store.bundle:
        for name, sha256 in bundle.files.items():
            if found := re.fullmatch(rf"pr-{number}-({pin}[0-9a-f]*)-{onto}\.patch", name):
                return found[1], download(ctx.store, name, sha256, str, lambda *_: None)
        ctx.store.need_network(f"pull request {number} for this source")
    place = ctx.store.place("repositories", redact(url))
    with ctx.store.reusing(place):
        head = _head(ctx, url, place, number, pin)
        name = f"pr-{number}-{head}-{onto}.patch"
        write = partial(_write, ctx, origin, earlier, _Repository(place), number, head)
        return head, ctx.store.entry("pulls", name, lambda out: write(out / name)) / name


def files(ctx: Context, origin: Origin) -> list[Path]:
    """One for each pull request that the settings name for this project. Some may be empty."""
    option, setting = _OPTIONS[origin.project]
    found: list[Path] = []
    for text in dict.fromkeys(getattr(ctx.settings, option)):
        number, _, pin = text.partition("@")
        # The first answer holds for the whole run, even if the pull request moves meanwhile.
        choice, earlier = f"{option} {number}", [path for path in found if path.stat().st_size]
        pin = pin or ctx.choices.get(choice, "")
        head, path = _one(ctx, origin, earlier, getattr(ctx.settings, setting), number, pin)
        found.append(path)
        skipped = "skipped, because the source already has its change"
        ctx.chose(choice, head, "its own change is applied" if path.stat().st_size else skipped)
    return found


def pinned(ctx: Context) -> dict[str, list[str]]:
    """The options that name the commits which this run has taken."""
    taken = [(*choice.split(" "), head) for choice, head in ctx.choices.items() if "pr " in choice]
    options = {o: [f"{n}@{head}" for of, n, head in taken if of == o] for o, _ in _OPTIONS.values()}
    return {option: values for option, values in options.items() if values}


def before(ctx: Context, origin: Origin, own: Sequence[Path]) -> tuple[Path, ...]:
    """The patches of the pull requests, and then the user's `own`."""
    return (*(path for path in files(ctx, origin) if path.stat().st_size), *own)
