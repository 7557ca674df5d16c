"""A patch is applied exactly or refused, and its hash stands for what it does."""

import subprocess
from pathlib import Path

import pytest
from support import tiny_vllm

from vllm_forge.errors import BuildError, RequestError
from vllm_forge.sources import patches

F = "one\ntwo\nthree\n"
TREE = {"f": F, "vllm/f": F, "vllm/x/m.py": "m\n", "tools/t": "t\n"}
NAMES = "--- a/f\n+++ b/f\n"
HUNK = "@@ -1,3 +1,3 @@\n one\n-two\n+2\n three\n"
EDIT = NAMES + HUNK
EDITED = {"f": "one\n2\nthree\n"}
GIT = "diff --git a/f b/f\n"
MAIL = f"From {'1' * 40} Mon Sep 17 00:00:00 2001\nSubject: x\n\n"
STAT = "---\n f | 2 +-\n 1 file changed, 1 insertion(+), 1 deletion(-)\n\n"
NOW, NEVER = "\t2026-01-02 03:04:05.000000000 +0000", "\t1970-01-01 08:00:00.000000000 +0800"


def read(text):
    Path("p.patch").write_bytes(text.encode())
    return patches.read(Path("p.patch"), "user")


def changes(text, files=TREE):
    """The files that differ afterwards."""
    tree = tiny_vllm.write(Path("tree"), files)
    patches.apply(read(text), tree)
    paths = (path for path in tree.rglob("*") if path.is_file())
    now = {str(path.relative_to(tree)): path.read_bytes().decode() for path in paths}
    return {name: now.get(name) for name in now | files if now.get(name) != files.get(name)}


def add(old, new):
    return f"--- {old}\n+++ {new}\n@@ -0,0 +1 @@\n+n\n"


def git_add(a, b, mode=100644):
    return f"diff --git {a} {b}\nnew file mode {mode}\n" + add("/dev/null", b)


def link(name, target):
    return git_add(f"a/{name}", f"b/{name}", 120000).replace("+n\n", f"+{target}\n\\ No newline\n")


def move(verb, old="f", new="g"):
    return f"diff --git a/{old} b/{new}\n{verb} from {old}\n{verb} to {new}\n"


@pytest.mark.parametrize("name", ["vllm/x/n.py", "vllm/new/n.py", "vllm/a b/c d.py", "n.py"])
@pytest.mark.parametrize("roots", [("old/", "new/"), ("/w/1/", "/w/2/"), None])
def test_a_patch_that_only_adds_keeps_its_folders(name, roots):
    text = add(roots[0] + name + NEVER, roots[1] + name + NOW) if roots else git_add(name, name)
    assert changes(text) == {name: "n\n"}


@pytest.mark.parametrize(
    "text",
    [
        add("/dev/null", "new/vllm/n.py"),
        git_add("new/vllm/n.py", "new/vllm/n.py"),
        add("old/top/n.py" + NEVER, "new/top/n.py" + NOW),
        add("vllm.orig/x/n.py" + NEVER, "vllm/x/n.py" + NOW),
        "--- old/vllm/f\n+++ new/vllm/f\n" + HUNK,
        "--- old/f\n+++ new/f\n" + HUNK + git_add("vllm/n.py", "vllm/n.py"),
    ],
)
def test_unclear_folders_are_not_guessed(text):
    with pytest.raises(RequestError, match=r"Line \d+ of p.patch .* how many leading folders"):
        changes(text)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (EDIT + "+more\n", 8, "outside the lines"),
        (EDIT + "\n four\n-five\n", 10, "outside the lines"),
        (EDIT + "-- \n+more\n", 8, "outside the lines"),
        (EDIT + "@@\n-three\n+3\n", 8, "not a hunk header"),
        (NAMES + "@@\n-three\n+3\n", 2, "not followed by a hunk header"),
        (EDIT + "note\n" + HUNK, 9, "no complete file header"),
        (HUNK + EDIT, 1, "no complete file header"),
        (EDIT.replace("+2\n", "+2\n+3\n"), 8, "does not fit the counts"),
        (EDIT.removesuffix("+2\n three\n"), 3, "cut off"),
        (NAMES + "@@ -2,2 +2 @@\n-two\n", 3, "cut off"),
        (NAMES + "@@ -1,2 +1,2 @@\n one\n", 3, "changes nothing"),
        (EDIT + "diff -ruN a/g b/g\n", 8, "cut off"),
        (EDIT + GIT, 8, "cut off"),
        (GIT + "new file mode 100644\nindex 0000000..1234567\n", 1, "cut off"),
        (move("rename") + "similarity index 90%\n", 1, "cut off"),
        (MAIL + STAT + EDIT + MAIL + STAT, 20, "cut off"),
        (MAIL + EDIT + "\n" + GIT + EDIT, 4, "commit message"),
        (MAIL + GIT + EDIT + f"commit {'2' * 40}\n" + STAT + GIT + EDIT, 4, "commit message"),
        (MAIL + "Content-Transfer-Encoding: quoted-printable\n" + EDIT, 4, "mail program"),
        (GIT + "index 1..2 100644\nGIT binary patch\nliteral 1\n", 1, "binary"),
        (GIT + "index 1..2 160000\n" + EDIT, 1, "submodule"),
        (EDIT + "Submodule s 1234567..89abcde:\n  > x\n", 8, "submodule"),
        (EDIT + "diff --cc f\n", 8, "combined"),
        (EDIT + "* Unmerged path g\n", 8, "merge"),
        ("diff -ru old/f new/f\n" + EDIT + "只在 new 存在：n.py\n", 9, "remark"),  # noqa: RUF001
        (GIT + "new mode 7\n", 1, "file mode"),
        (GIT + EDIT.replace("b/f", "b/g"), 1, "does not agree"),
        (EDIT.replace("b/f", "/dev/null"), 2, "names no file"),
        (add("/dev/null", "b/" + "n" * 256), 1, "no file can have"),
        (add("/dev/null", '"b/\\000"'), 1, "no file can have"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(text, line, cause):
    with pytest.raises(RequestError, match=f"line {line} .*{cause}"):
        read(text)


@pytest.mark.parametrize(
    ("flags", "old", "new", "cause"),
    [
        ("-ru", {}, {"a": "a\n"}, "without -N"),
        ("-ru", {"z": "z\n"}, {}, "without -N"),
        ("-ruN", {"z": "\0a"}, {"z": "\0b"}, "binary"),
        ("-ru", {"z/y": "y\n"}, {"z": "z\n"}, "type of a file"),
        ("-rc", {}, {}, "context diff"),
        ("-rcp", {}, {}, "context diff"),
        ("-r", {}, {}, "without -u"),
        ("-rq", {}, {}, "how the files differ"),
    ],
)
def test_what_diff_leaves_out_is_refused(flags, old, new, cause):
    tiny_vllm.write(Path("old"), {"f": F} | old)
    tiny_vllm.write(Path("new"), EDITED | new)
    done = subprocess.run(["env", "LC_ALL=C", "diff", flags, "old", "new"], capture_output=True)
    with pytest.raises(RequestError, match=rf"line \d+ .*{cause}"):
        read(done.stdout.decode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("diff --git a/vllm/f b/vllm/f\ndeleted file mode 100644\n", "has more lines"),
        (add("/dev/null", "b/vllm"), "in the way"),
        (add("/dev/null", "b/f/n"), "in the way"),
        (link("l", "vllm") + add("/dev/null", "b/l/n"), "in the way"),
        (link("l", "../p.patch"), "outside the source"),
        (link("l", "/p.patch"), "outside the source"),
        (link("vllm/up", "..") + link("vllm/l", "up/.."), "outside the source"),
        (add("/dev/null", "b/.git/config"), "outside the source"),
        (move("copy", new="vllm/f"), "which exists"),
        (NAMES + "@@ -9,0 +10 @@\n+n\n", "does not match"),
        (NAMES + "@@ -1 +1 @@\n-one\n+1\n\\ No newline at end of file\n", "the end of f"),
        (NAMES + "@@ -1,2 +1,2 @@\n-one\n+1\n", "may be cut off"),
    ],
)
def test_a_patch_that_does_not_fit_changes_nothing(text, cause):
    with pytest.raises((BuildError, RequestError), match=cause):
        changes(add("/dev/null", "b/first") + text)
    assert sorted(path.name for path in Path("tree").iterdir()) == ["f", "tools", "vllm"]


@pytest.mark.parametrize(
    ("hunks", "text"),
    [
        ("@@ -2 +2 @@\n-a\n+b\n", "a\nx\na\n"),
        ("@@ -2,2 +2 @@\n-x\n y\n@@ -5,2 +4 @@\n-a\n a\n", "0\n0\n0\nx\ny\na\na\na\n"),
        ("@@ -2,0 +3 @@\n+b\n", "0\nx\na\n"),
        ("@@ -2 +2,2 @@\n a\n+b\n", "x\na\nx\na\n"),
    ],
)
def test_a_hunk_with_two_likely_places_is_refused(hunks, text):
    with pytest.raises(BuildError, match="more than one place in f"):
        changes(NAMES + hunks, {"f": text})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GIT + EDIT + move("copy"), EDITED | {"g": F}),
        (MAIL + GIT + EDIT + MAIL + move("copy"), EDITED | {"g": EDITED["f"]}),
        (
            move("rename", "f", "tools/t") + move("rename", "tools/t", "f"),
            {"f": "t\n", "tools/t": F},
        ),
        (EDIT + git_add("vllm/n.py", "vllm/n.py"), EDITED | {"vllm/n.py": "n\n"}),
        (git_add("vllm/tools/n.py", "vllm/tools/n.py"), {"vllm/tools/n.py": "n\n"}),
        ("diff --git vllm/a b vllm/a b\nnew file mode 100644\n", {"vllm/a b": ""}),
        ("diff --git f a b\nrename from f\nrename to a b\n", {"f": None, "a b": F}),
        (add("a/n\tThu Jan  1 00:00:00 1970", "b/n"), {"n": "n\n"}),
        (add("/dev/null", "b/n 2026-01-02 03:04:05"), {"n": "n\n"}),
        (MAIL + "Only in a: b\n" + add("/dev/null", "b/n") + STAT + EDIT + "-- \n2.39\n", EDITED),
    ],
)
def test_the_tree_is_what_the_patch_states(text, expected):
    assert changes(text) == expected


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: text.replace("\r", ""),
        lambda text: text.replace("\r", "").replace("\n", "\r\n"),
        lambda text: text.replace("\r", "").replace("\n", "\r"),
        lambda text: text.rstrip(),
        lambda text: "\n".join(line.rstrip() for line in text.splitlines()).rstrip(),
    ],
)
def test_a_file_keeps_its_line_ends_and_blanks_however_the_patch_was_saved(end, saved):
    text = NAMES + "@@ -1,4 +1,4 @@\n" + " a \n-b\t\n+c\n \n \n".replace("\n", end)
    files = {"f": "a \nb\t\n\n\n".replace("\n", end)}
    assert changes(saved(text), files) == {"f": "a \nc\n\n\n".replace("\n", end)}


def test_patches_that_do_different_things_have_different_hashes():
    texts = [
        move("copy"),
        move("rename"),
        move("copy") + EDIT.replace("b/f", "b/g"),
        move("rename") + EDIT.replace("b/f", "b/g"),
        EDIT.replace("b/f", "b/g"),
        EDIT,
        EDIT.replace("+2", "+2\r"),
        GIT + "old mode 100644\nnew mode 100755\n" + EDIT,
        GIT + "old mode 100755\nnew mode 100644\n" + EDIT,
        MAIL + GIT + EDIT + move("copy"),
        MAIL + GIT + EDIT + MAIL + move("copy"),
        *(git_add("a/n", "b/n", mode) for mode in (100644, 100755, 120000)),
        git_add("b/n", "b/n"),
    ]
    assert len({read(text).sha256 for text in texts}) == len(texts)


RELEASED = {
    "edit": EDIT,
    "mail": MAIL + STAT + GIT + "index 1..2 100755\n" + EDIT + "-- \n2.39.5\n\n",
    "add": git_add('"a/\\303\\251"', '"b/\\303\\251"') + "\\ No newline at end of file\n",
    "no prefix": git_add("vllm/n.py", "vllm/n.py"),
    "empty": "diff --git a/a b b/a b\nnew file mode 100644\nindex 0000000..e69de29\n",
    "delete": GIT + "deleted file mode 100755\n--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n",
    "diff -N": add("old/vllm/n.py" + NEVER, "new/vllm/n.py" + NOW),
    "trimmed": NAMES + "@@ -1,3 +1,3 @@\n-a\n+b",
}


@pytest.mark.parametrize(
    ("kind", "sha256"),
    [
        ("edit", "c6b33c733a57de2d4425016eeab43ae5c1ada6c4cb265c5878dd29a25a6b3e5f"),
        ("mail", "c6b33c733a57de2d4425016eeab43ae5c1ada6c4cb265c5878dd29a25a6b3e5f"),
        ("add", "0a74a6fc97c6d7733fa5c465d7914402a8884b62b6a9187fa124bb9ec1d474dc"),
        ("no prefix", "8cf28e3c1b528fc7a1c79ce9b9e2461b60efba18c60ab446064d92fc4fa06949"),
        ("empty", "8755ee398f0bacb02feca836b0d80aeb8e0a3b15971e03ce5d240ac42c5bcdaa"),
        ("delete", "a074ced05f148af3d67b10a2ee18a9b7801cd070b748954f6dd53b9a348cbe55"),
        ("diff -N", "4bf35853747a8cadb93e80633e8c8b15ac5b970860256c8810ab40538990becc"),
        ("trimmed", "0cb8a84bfb84d93e2af1b1015cf4c6363b963945f3e4fbecd30f81399f11b07e"),
    ],
)
def test_plain_changes_keep_the_hash_that_versions_were_released_with(kind, sha256):
    assert read(RELEASED[kind]).sha256 == sha256
