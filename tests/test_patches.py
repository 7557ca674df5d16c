import difflib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import tiny_vllm

from vllm_forge.errors import BuildError, RequestError
from vllm_forge.sources import patches

CLEAN = "--- a/f.txt\n+++ b/f.txt\n@@ -1,3 +1,3 @@\n one\n-two\n+2\n three\n"


def applied(folder, saved, text="one\ntwo\nthree\n"):
    (folder / "tree").mkdir(exist_ok=True)
    (folder / "tree/f.txt").write_text(text)
    (folder / "p.patch").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    patch = patches.read(folder / "p.patch", "user")
    patches.apply(patch, folder / "tree")
    return patch.sha256, {path.name: path.read_text() for path in (folder / "tree").iterdir()}


LINES = st.lists(
    st.sampled_from(["a\n", "b\n", "\n", "-- x\n", "++ y\n", "@@\n", "é\n"]), min_size=1
)


@given(LINES, LINES, st.integers(1, 3))
def test_any_diff_turns_its_old_text_into_its_new(old, new, context):
    assume(old != new)
    diff = "".join(difflib.unified_diff(old, new, "a/f.txt", "b/f.txt", n=context))
    with tempfile.TemporaryDirectory() as folder:
        assert applied(Path(folder), diff, "".join(old))[1] == {"f.txt": "".join(new)}


@pytest.mark.parametrize(
    "saved",
    [CLEAN.replace("\n", "\r\n"), "\ufeff" + CLEAN, CLEAN.rstrip(), "Artifact: why\n\n" + CLEAN],
)
def test_a_patch_as_editors_save_it_is_the_same_patch(tmp_path, saved):
    assert applied(tmp_path, saved) == applied(tmp_path, CLEAN)


def test_a_hunk_follows_its_lines_when_they_move(tmp_path):
    lower = CLEAN.replace("-1,3 +1,3", "-5,3 +5,3")
    assert applied(tmp_path, lower, "0\none\ntwo\nthree\n")[1] == {"f.txt": "0\none\n2\nthree\n"}


def test_files_are_added_and_removed(tmp_path):
    diff = "--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+x\n\\ No newline at end of file\n"
    diff += "--- a/f.txt\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n"
    assert applied(tmp_path, diff, "old\n")[1] == {"new": "x"}


@pytest.mark.parametrize(
    ("saved", "error", "named"),
    [
        (CLEAN.replace("-two", "-deux"), BuildError, "Hunk 1 of p.patch does not match f.txt"),
        (CLEAN.replace("f.txt", "g.txt"), BuildError, "g.txt, which the source lacks"),
        (CLEAN.replace("f.txt", "../p.patch"), RequestError, "outside the source"),
        (CLEAN.removesuffix(" three\n"), BuildError, "Hunk 1"),
        (CLEAN.replace("-two", "two"), RequestError, "Cannot read"),
        (CLEAN.encode("utf-16"), RequestError, "not UTF-8"),
        ("", RequestError, "no unified diff"),
    ],
)
def test_a_bad_patch_is_named(tmp_path, saved, error, named):
    with pytest.raises(error, match=named):
        applied(tmp_path, saved)


BEFORE = {"vllm/说明.py": "a\n\nb\n\n\n", "vllm/gone.py": "gone\n", "setup.py": "same\n"}
AFTER = {"vllm/说明.py": "a\n\n中文\n\n\n", "vllm/sub/new.py": "new\n", "setup.py": "same\n"}
GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
SAVED = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "no final newline": lambda text: text.removesuffix("\n"),
    "trimmed": lambda text: "\n".join(line.rstrip() for line in text.splitlines()).rstrip(),
}


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


@pytest.mark.parametrize(
    "command",
    [
        ["git", "-C", "new", "diff", "HEAD^"],
        ["git", "-C", "new", "diff", "--no-prefix", "HEAD^"],
        ["git", "-C", "new", "-c", "core.quotePath=false", "diff", "HEAD^"],
        ["git", "-C", "new", "format-patch", "--stdout", "-1"],
        ["diff", "-ruN", "-x", ".git", "old", "new"],
        ["diff", "-ruN", "-x", ".git", "./old/", "./new/"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("saved", SAVED)
def test_real_tools_output_as_editors_save_it(tmp_path, command, saved):
    tiny_vllm.write(tmp_path / "old", BEFORE)
    subprocess.run(["git", "init", "-q", "new"], check=True)
    for files in (BEFORE, AFTER):
        shutil.rmtree("new/vllm", ignore_errors=True)
        tiny_vllm.write(tmp_path / "new", files)
        for words in (["add", "-A"], ["commit", "-qm", "Change\n\n- a list"]):
            subprocess.run([*GIT, "-C", "new", *words], check=True)
    text = subprocess.run(command, capture_output=True, text=True).stdout
    Path("补丁.patch").write_bytes(SAVED[saved](text).encode())
    patches.apply(patches.read(Path("补丁.patch"), "user"), tmp_path / "old")
    assert files_of(tmp_path / "old") == AFTER


@pytest.mark.parametrize(
    "names", [("d/f.txt.orig", "d/f.txt"), ("d/f.txt", "/tmp/mine.txt"), ("x/d/f.txt", "y/d/f.txt")]
)
def test_diff_u_of_two_files_changes_the_one_in_the_source(tmp_path, names):
    tiny_vllm.write(tmp_path / "tree", {"d/f.txt": "one\ntwo\nthree\n", "f.txt": "other\n"})
    Path("p.patch").write_text(CLEAN.replace("a/f.txt", names[0]).replace("b/f.txt", names[1]))
    patches.apply(patches.read(Path("p.patch"), "user"), tmp_path / "tree")
    assert files_of(tmp_path / "tree") == {"d/f.txt": "one\n2\nthree\n", "f.txt": "other\n"}


@pytest.mark.parametrize(("verb", "left"), [("rename", {}), ("copy", {"f.txt": "old\n"})])
def test_git_renames_and_copies(tmp_path, verb, left):
    diff = (
        f"diff --git a/f.txt b/g.txt\nsimilarity index 100%\n{verb} from f.txt\n{verb} to g.txt\n"
    )
    assert applied(tmp_path, diff, "old\n")[1] == {"g.txt": "old\n"} | left
