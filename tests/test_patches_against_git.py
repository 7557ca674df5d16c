"""Our applier is held to `git apply` on generated trees and on what real tools write for them."""

import difflib
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from vllm_forge.errors import BuildError, RequestError
from vllm_forge.sources import patches

FOLDERS = ["", "vllm/", "vllm/", "vllm/x/", "vllm/a b/", "a/", "b/", "文 档/"]
NAMES = ["f.py", "g.py", "x", "two words", "a b/c", "说明.py", 'q"t', "é b.txt", "x x"]
LINES = ["a", "a", "a", "b", "", "", "- ", "-- x", "++ y", "@@", "\\ z", "é", "c \t", "p\fq\u2028r"]
MESSAGES = [
    "Change\n\n- a list\n+ and more",
    "Quote\n\n--- a/vllm/keep\n+++ b/vllm/keep\n@@ -1 +1 @@\n-keep\n+lost\n\nOnly in a: b",
    "Quote\n\n---\ndiff --git a/vllm/keep b/vllm/keep\nold mode 100644\nnew mode 100755\n\n@@",
]
GUESSES = ("more than one place", "only above the hunk before", "not clear how many")
ENV = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}
GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]


def run(*words, cwd="."):
    env = ENV | {"GIT_CEILING_DIRECTORIES": str(Path.cwd())}
    return subprocess.run(words, cwd=cwd, env=env, capture_output=True)


def text(rng, old=None):
    end = "\r\n" if (rng.random() < 0.2 if old is None else "\r\n" in old) else "\n"
    lines = old.removesuffix(end).split(end) if old else []
    for _ in range(rng.choice([0, 1, 5, 9]) if old is None else rng.randint(1, 3)):
        at = rng.randint(0, len(lines))
        fresh = [rng.choice([*LINES, f"line {rng.random()}"] * 2 + [f"{rng.random()}"] * 9)]
        lines[at : at + rng.randint(0, 2)] = fresh + rng.choices(LINES, k=rng.randint(0, 4))
    if old and rng.random() < 0.3:
        at = rng.randint(0, len(lines))
        del lines[at : at + rng.randint(1, 3)]
    return end.join(lines) + (end if lines and rng.random() < 0.8 else "")


def changed(rng, files, kinds):
    """A file is its text and its kind: plain, executable or link."""
    files = dict(files)
    for kind in kinds:
        name = rng.choice(FOLDERS) + rng.choice(NAMES)
        if any(f"{a}/".startswith(f"{b}/") for f in files for a, b in ((f, name), (name, f))):
            name = f"vllm/{rng.random()}"
        plain = [f for f in files if files[f][1] != "link" and f != "vllm/keep"]
        if kind == "add" or len(plain) < 2:
            files[name] = text(rng), "plain"
            continue
        one, other = rng.sample(plain, 2)
        if kind == "link":
            files[rng.choice([name, one])] = "to", "link"
            files |= {
                f: (rng.choice(["./f", "x"]), k) for f, (_, k) in files.items() if k == "link"
            }
        elif kind == "mode":
            files[one] = files[one][0], "plain" if files[one][1] == "executable" else "executable"
        elif kind == "swap":
            files[one], files[other] = files[other], files[one]
        elif kind == "folder":
            files[f"{one}/inner"] = files.pop(one)
        if kind in ("copy", "rename"):
            files[name] = files[one]
        if kind in ("delete", "rename"):
            del files[one]
        for each in {"edit": [one], "copy": [one, name], "rename": [name]}.get(kind, []):
            if kind == "edit" or rng.random() < 0.6:
                files[each] = text(rng, files[each][0]), files[each][1]
    return files


def write(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    for name, (content, kind) in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "link":
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode())
            path.chmod(0o755 if kind == "executable" else 0o644)


def state(folder):
    def of(path):
        if path.is_symlink():
            return os.readlink(path)  # noqa: PTH115
        return path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o100)

    return {str(path.relative_to(folder)): of(path) for path in Path(folder).rglob("*")}


def moved(rng, files):
    def more(content):
        lines = content.split("\n")
        end = "\r" if "\r\n" in content else ""
        at = rng.choice([0, rng.randrange(len(lines)), len(lines) - 1])
        lines[at:at] = [line + end for line in rng.choices(LINES, k=rng.randint(0, 3))]
        return "\n".join(lines)

    return {f: (more(c) if c and k != "link" else c, k) for f, (c, k) in files.items()}


def ours(diff, files):
    write("ours", files)
    before = state("ours")
    Path("p.patch").write_bytes(diff)
    try:
        patches.apply(patches.read(Path("p.patch"), "user"), Path("ours"))
    except (BuildError, RequestError) as error:
        assert state("ours") == before
        return error.message
    return state("ours")


def gits(diffs, files, words):
    write("gits", files)
    flags = [f"-p{int('--no-prefix' not in words)}"]
    for diff in filter(None, diffs):
        Path("g.patch").write_bytes(diff)
        if run("git", "apply", *flags, "../g.patch", cwd="gits").returncode:
            return None
    return state("gits")


def agree(result, expected):
    """We refuse what git refuses. Beyond that, we refuse only where git has to guess."""
    if isinstance(result, dict):
        assert result == expected
    elif expected is not None:
        assert any(cause in result for cause in GUESSES), result


def check(rng, diff, by_commit, first, last, words):
    """`by_commit` holds the same changes without messages, which git would read as changes.

    Returns whether the diff was applied.
    """
    write("last", last)
    result = ours(diff, first)
    if "not clear how many" in result:
        assert "--no-prefix" in words or "-ruN" in words
        return False
    agree(result, expected := gits(by_commit, first, words))
    if isinstance(result, str):  # git cannot apply all that it writes
        assert expected is None or "-U0" in words
        return False
    assert result == state("last")
    saved = b"\xef\xbb\xbf" + diff.replace(b"\n", b"\r\n")
    assert ours(saved if b"\r" in diff else saved.removesuffix(b"\r\n"), first) == result
    shifted = moved(rng, first)
    agree(ours(diff, shifted), gits(by_commit, shifted, words))
    return True


@pytest.mark.parametrize("seed", range(30))
def test_gits_diffs(seed):
    rng = random.Random(seed)
    kinds = ["edit"] * 4 + ["add", "delete", "rename", "copy", "swap", "mode", "link", "folder"]
    trees = [changed(rng, {"vllm/keep": ("keep\n", "plain")}, ["add"] * 5 + ["mode", "link"])]
    for _ in range(rng.choice([1, 1, 3])):
        trees.append(changed(rng, trees[-1], rng.choices(kinds, k=rng.randint(1, 5))))
    git = [*GIT, "--git-dir=repo", "--work-tree=work", "-c", f"core.quotePath={seed % 2}"]
    run("git", "init", "-q", "--bare", "--template=", "repo")
    for files in trees:
        write("work", files)
        run(*git, "add", "-A")
        run(*git, "commit", "--allow-empty", "-qm", rng.choice(MESSAGES))
    commits = [f"HEAD~{n}" for n in reversed(range(len(trees)))]
    for command in (
        ["-c", f"diff.mnemonicPrefix={rng.randint(0, 1)}", "diff", commits[0]],
        rng.choice([["format-patch", "--stdout", commits[0]], ["show", *commits[1:]]]),
    ):
        words = [f"-U{rng.choice([0, 1, 1, 2, 3, 3])}", *rng.choice([[], [], ["--no-prefix"]])]
        words += rng.choice([["--no-renames"], ["-M"], ["-C"], ["-C", "-C"], ["-B", "-C"]])
        words += ["--stat"] * ("format-patch" in command)
        diff = run(*git, *command, *words).stdout
        each = (run(*git, "show", "--format=", commit, *words).stdout for commit in commits[1:])
        if b"diff --git" in diff:
            check(
                rng, diff, [diff] if "diff" in command else list(each), trees[0], trees[-1], words
            )
        else:
            assert trees[0] == trees[-1]


def test_diffs_of_two_folders(monkeypatch, tmp_path):
    applied = 0
    for seed in range(10):
        (folder := tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(folder)
        applied += diff_of_two_folders(seed)
    assert applied >= 8


def diff_of_two_folders(seed):
    rng = random.Random(seed)
    first = changed(rng, {"vllm/keep": ("keep\n", "plain")}, ["add"] * 6)
    kinds = rng.choices(["edit", "edit", "add", "delete", "rename", "swap"], k=rng.randint(1, 4))
    # diff -N cannot tell an empty file from none.
    first, last = (
        {name: (content or "-\n", kind) for name, (content, kind) in files.items()}
        for files in (first, changed(rng, first, kinds) | {"vllm/y/n.py": ("new\n", "plain")})
    )
    old, new = rng.choice([("a", "b"), ("old", "new"), ("vllm-0.35.0", "my copy")])
    write(old, first)
    write(new, last)
    words = ["-ruN", *rng.choice([[], ["-p"]])]
    diff = run("diff", *words, old, new).stdout
    return check(rng, diff, [diff], first, last, words)


@pytest.mark.slow
def test_moved_hunks_among_repeated_lines():
    rng, applied, refused = random.Random(0), 0, 0
    for _ in range(400):
        old = rng.choices(["a\n", "b\n", "c\n"], k=20)
        new, now = list(old), list(old)
        for _ in range(2):
            at = rng.randint(0, len(new))
            new[at : at + rng.randint(0, 1)] = ["x\n"]
        at = rng.choice([0, rng.randint(0, len(old)), len(old)])
        now[at : at + rng.randint(0, 1)] = rng.choices(old, k=rng.randint(0, 4))
        diff = "".join(difflib.unified_diff(old, new, "a/f", "b/f", n=rng.randint(1, 3))).encode()
        files = {"f": ("".join(now), "plain")}
        agree(result := ours(diff, files), expected := gits([diff], files, []))
        applied, refused = applied + (result == expected), refused + (expected is None)
    assert applied > 200
    assert refused > 80


EDIT = "--- a/f\n+++ b/f\n"
ADD = "--- /dev/null\n+++ b/{}\n@@ -0,0 +1 @@\n+n\n"


@pytest.mark.parametrize(
    ("diff", "cause"),
    [
        (EDIT + "@@ -2,3 +2,4 @@\n b\n c\n d\n+n\n", "the end of f"),
        (EDIT + "@@ -3,2 +3 @@\n c\n-d\n", "the end of f"),
        (EDIT + "@@ -1,2 +1,3 @@\n+n\n b\n c\n", "the start of f"),
        (EDIT + "@@ -1,3 +1,3 @@\n b\n-c\n+n\n d\n", "the start of f"),
        (EDIT + "@@ -0,0 +1 @@\n+n\n", "the end of f"),
        (EDIT + "@@ -3 +3 @@\n-c\n+n\n", "no context after it"),
        (EDIT + "@@ -1,2 +1 @@\n-a\n b\n\n@@ -4,2 +3 @@\n d\n-e\n", "no complete file header"),
        (EDIT + "@@ -4,2 +4,2 @@\n d\n-e\n\\\n+n\n", "does not fit"),
        ("diff --git a/n b/n\n" + ADD.format("n"), "does not agree"),
        (ADD.format("x/.GIT/config"), "outside the source"),
        (ADD.format("git~1/config"), "outside the source"),
        (
            "diff --git a/.gitmodules b/.gitmodules\nnew file mode 120000\n"
            + ADD.format(".gitmodules"),
            "git forbids",
        ),
    ],
)
def test_what_git_refuses_is_refused(diff, cause):
    files = {"f": ("a\nb\nc\nd\ne\n", "plain")}
    assert gits([diff.encode()], files, []) is None
    assert cause in ours(diff.encode(), files)


def test_no_damage_to_a_patch_gets_past_us_that_git_refuses():
    numbered = ["".join(f"{word} {n}\n" for n in range(12)) for word in "fghi"]
    first = {name: (content, "plain") for name, content in zip("fghi", numbered, strict=True)}
    last = {
        "f": (numbered[0].replace("f 1\n", "").replace("f 11\n", "end"), "plain"),
        "moved": (numbered[1].replace("g 5", "five"), "plain"),
        "h": (numbered[2], "executable"),
        "new": ("new\n", "plain"),
    }
    git = [*GIT, "--git-dir=repo", "--work-tree=work"]
    run("git", "init", "-q", "--bare", "repo")
    for files in (first, last):
        write("work", files)
        run(*git, "add", "-A")
        run(*git, "commit", "-qm", "Change")
    lines = run(*git, "diff", "-M", "HEAD^").stdout.splitlines(keepends=True)
    assert ours(b"".join(lines), first) == state("work")
    wrong = []
    for at, line in enumerate(lines):
        for instead in (b"", line * 2, b"\n" + line, b"note\n" + line, line[:-3] + b"\n"):
            diff = b"".join([*lines[:at], instead, *lines[at + 1 :]])
            if isinstance(result := ours(diff, first), dict):
                wrong += [(line, instead)] * (result != gits([diff], first, []))
    assert not wrong, wrong


@pytest.mark.parametrize("then", ["rewritten", "swapped"])
def test_a_renamed_file_whose_name_is_used_again(then):
    f, g = (("".join(f"{word} {n}\n" for n in range(99)), "plain") for word in ("first", "other"))
    first = {"f": f} | ({"g": g} if then == "swapped" else {})
    git = [*GIT, "--git-dir=repo", "--work-tree=work"]
    run("git", "init", "-q", "--bare", "repo")
    for files in (first, {"f": g, "g": f}):
        write("work", files)
        run(*git, "add", "-A")
        run(*git, "commit", "-qm", "Change")
    assert ours(run(*git, "show", "-B", "-M").stdout, first) == state("work")
