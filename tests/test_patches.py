import difflib
import io
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from vllm_forge.errors import BuildError, RequestError
from vllm_forge.sources import archive, patches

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


@given(LINES, LINES, st.integers(0, 3))
def test_any_diff_turns_its_old_text_into_its_new(old, new, context):
    assume(old != new)
    diff = "".join(difflib.unified_diff(old, new, "a/f.txt", "b/f.txt", n=context))
    with tempfile.TemporaryDirectory() as folder:
        assert applied(Path(folder), diff, "".join(old))[1] == {"f.txt": "".join(new)}


@pytest.mark.parametrize(
    "saved",
    [CLEAN.replace("\n", "\r\n"), "\ufeff" + CLEAN, CLEAN.rstrip(), "Subject: why\n\n" + CLEAN],
)
def test_a_patch_as_editors_save_it_is_the_same_patch(tmp_path, saved):
    assert applied(tmp_path, saved) == applied(tmp_path, CLEAN)


def test_a_hunk_follows_its_lines_when_they_move(tmp_path):
    assert applied(tmp_path, CLEAN, "0\none\ntwo\nthree\n")[1] == {"f.txt": "0\none\n2\nthree\n"}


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
        (CLEAN.removesuffix(" three\n"), RequestError, "Cannot read"),
        (CLEAN.encode("utf-16"), RequestError, "not UTF-8"),
        ("", RequestError, "no unified diff"),
    ],
)
def test_a_bad_patch_is_named(tmp_path, saved, error, named):
    with pytest.raises(error, match=named):
        applied(tmp_path, saved)


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("top/../../../escaped"), io.BytesIO())
    with pytest.raises(tarfile.FilterError):
        archive.unpack(tmp_path / "a.tar", tmp_path / "entry/tree")
    assert not (tmp_path / "escaped").exists()
