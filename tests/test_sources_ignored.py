"""What only lies in a source stays out of our copy, and what the source needs stays in."""

import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.sources import FILES, PIN, commit, content, git, given_as
from support.tiny_vllm import write

from vllm_forge.bundles.inputs import Inputs
from vllm_forge.errors import RequestError
from vllm_forge.sources import deps, origin
from vllm_forge.sources.ignores import Ignores
from vllm_forge.sources.selection import RECORD
from vllm_forge.store.digest import tree_files

RULES = {".gitignore": "*.so\n*_hip*\nlib/\n*.csv\nsecrets/\n*_local.py\nvllm/vendored/\n"}
USES = {"vllm/__init__.py": "from vllm.ops import rdna_hip\nimport vllm.vendored.flash\n"}
MODULE = {"vllm/ops/rdna_hip.py": ""}


def own(context, source):
    return origin.own(context(), "vllm", str(source), "--source")


def names(folder):
    return set(tree_files(folder)) - {RECORD}


def bundled(found):
    inputs = Inputs(Path("kit"), "kit/")
    inputs.add_source("source", found)
    return Path(inputs.options["source"][0])


@pytest.mark.parametrize("form", ["folder", "checkout", "tar"])
def test_ignored_files_and_litter_stay_out(taken, small_fork, form):
    rules = RULES | {"csrc/.gitignore": "token\n!kept.csv\n", "csrc/kept.csv": ""}
    write(small_fork, rules)
    if form == "checkout":
        commit(small_fork)
    left = [".env", "vllm/.env", "vllm/nohup.out", "vllm/a.py.orig", "secrets/key", "csrc/token"]
    write(small_fork, dict.fromkeys([*left, "vllm/keys_local.py", "vllm/lib/a.json"], "secret"))
    given = small_fork if form == "checkout" else given_as(form, small_fork)
    assert names(taken(given)) == {*FILES, *rules}


def test_a_checkout_obeys_the_users_own_rules_and_those_of_a_submodule(context, small_fork):
    commit(write(Path("inner"), {".gitignore": "token\n", "lib/a.h": ""}))
    commit(write(small_fork, RULES))
    inner = str(Path("inner").absolute())
    git(small_fork, "-c", "protocol.file.allow=always", "submodule", "add", "-q", inner, "csrc/in")
    write(small_fork, {".git/info/exclude": "mine\n", "mine": "", "csrc/in/token": ""})
    more = {".gitmodules", "csrc/in/.gitignore", "csrc/in/lib/a.h"}
    assert names(own(context, small_fork).snapshot) == {*FILES, *RULES, *more}


@pytest.mark.parametrize("form", ["folder", "checkout", "tar"])
def test_a_submodules_files_stay_in_an_ignored_folder(taken, small_fork, form):
    kept = {".gitignore": "csrc/third_party/\n*.csv\n", "csrc/third_party/catlass/a.csv": ""}
    kept[".gitmodules"] = '[submodule "catlass"]\n\tpath = csrc/third_party/catlass\n'
    write(small_fork, kept | {"csrc/third_party/downloaded/a.h": ""})
    assert names(taken(given_as(form, small_fork))) == {*FILES, *kept}


@pytest.mark.parametrize("form", ["folder", "tar"])
@pytest.mark.parametrize("rules", [RULES, {}])
def test_a_prebuilt_library_stays_and_an_earlier_build_does_not(context, small_fork, form, rules):
    kept = {"vllm/libs/libfast.so": "", "vllm/_fast.abi3.so": ""} | rules
    kept["CMakeLists.txt"] = "define_extension_target(spinloop)"
    left = ["vllm/_C.abi3.so", "vllm/_moe_C.abi3.so", "vllm/spinloop.abi3.so", "vllm/vllm-rs"]
    left += ["vllm/_rust_parser.abi3.so", "build/libx.so", "vllm.egg-info/PKG-INFO"]
    write(small_fork, kept | dict.fromkeys(left, ""))
    assert names(own(context, given_as(form, small_fork)).snapshot) == {*FILES, *kept}


def test_a_folder_keeps_the_ignored_code_that_it_uses(context, small_fork):
    kept = RULES | USES | MODULE | {"csrc/lib/tile.h": '#include "row.h"', "csrc/lib/row.h": ""}
    kept["csrc/cpu/a.cpp"] = '#include "lib/tile.h"'
    write(small_fork, kept | {"vllm/vendored/flash.py": "", "csrc/cpu/b_hip.cpp": ""})
    assert names(own(context, small_fork).snapshot) == {*FILES, *kept}


def test_an_unpacked_release_keeps_all_that_it_lists(context, small_fork):
    kept = FILES | RULES | {"PKG-INFO": "", "vllm/lib/table.csv": "", "vllm/vendored/a.py": ""}
    listed = {"vllm.egg-info/SOURCES.txt": "\n".join([*kept, "vllm.egg-info/SOURCES.txt"])}
    found = own(context, write(small_fork, kept | listed | {"vllm/lib/mine.csv": ""}))
    assert names(found.snapshot) == set(kept)
    assert own(context, bundled(found)).snapshot == found.snapshot


def test_a_checkout_that_ignores_a_module_gets_advice_that_works(context, small_fork):
    commit(write(small_fork, RULES | USES | MODULE | {"vllm/vendored/flash.py": ""}))
    with pytest.raises(RequestError, match=r"git ignores vllm/ops/rdna_hip\.py, which") as raised:
        own(context, small_fork)
    git(small_fork, *shlex.split(raised.value.advice.split("`")[1])[1:])
    assert names(own(context, small_fork).snapshot) == {*FILES, *RULES, *MODULE}


@pytest.mark.parametrize("form", ["checkout", "url", "zip"])
def test_what_git_tracks_against_its_rules_survives_a_bundle(context, small_fork, form):
    forced = {"vllm/lib/table.csv": "", "vllm/_C_mine.so": "", "vllm/.hidden": "", "a.orig": ""}
    commit(write(small_fork, forced))
    write(small_fork, RULES)
    found = own(context, given_as(form, small_fork))
    assert content(found.snapshot) == FILES | RULES | forced
    again = own(context, bundled(found))
    assert (again.sha256, again.snapshot) == (found.sha256, found.snapshot)


def test_an_untracked_data_file_is_still_untracked_in_a_bundle(context, small_fork):
    commit(small_fork)
    found = own(context, write(small_fork, {"vllm/notes.txt": ""}))
    again = own(context, bundled(found))
    assert (again.sha256, again.snapshot) == (found.sha256, found.snapshot)
    commit(small_fork)
    assert own(context, small_fork).sha256 != found.sha256


@pytest.mark.parametrize("form", ["checkout", "tar"])
def test_a_dep_travels_without_its_ignored_files(context, small_fork, form):
    commit(write(small_fork, {"table.csv": ""}))
    write(small_fork, RULES | {"secrets/key": ""})
    if form == "tar":
        shutil.rmtree(small_fork / ".git")
    dep = deps.locate(context(), "acl", PIN, Path(given_as(form, small_fork)))
    inputs = Inputs(Path("kit"), "kit/")
    inputs.add_deps([dep])
    copy = Path(inputs.options["dep"][0].removeprefix("acl="))
    assert names(copy) == {*FILES, *RULES, *(["table.csv"] if form == "checkout" else [])}
    assert deps.locate(context(), "acl", PIN, copy).sha256 == dep.sha256


PARTS = st.sampled_from(["a", "b", "a.c", "*", "**", "*.c", "?", "[ab]", "[a", "\\a", "#"])
RULE = st.builds(
    lambda before, parts, after: before + "/".join(parts) + after,
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(PARTS, min_size=1, max_size=3),
    st.sampled_from(["", "", "/", " ", "\r"]),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(RULE, max_size=4), st.lists(RULE, max_size=2))
def test_the_rules_mean_what_they_mean_to_git(outer, inner):
    files = ["a.c", "b/a", "b/a.c", "a/b/a.c", "a/b/b/a", "a/a", "a/a.c/b"]
    with tempfile.TemporaryDirectory() as name:
        rules = {".gitignore": "\n".join([*outer, ""]), "a/.gitignore": "\n".join([*inner, ""])}
        top = write(Path(name), dict.fromkeys(files, "") | rules)
        git(top, "init", "-q")
        theirs = git(top, "ls-files", "-o", "--exclude-per-directory=.gitignore").split()
        ignores = Ignores(top)
        for file in files:
            levels = [(file, False), *((str(each), True) for each in Path(file).parents[:-1])]
            decided = [ignores.last(*level) or "!" for level in levels]
            assert all(rule.startswith("!") for rule in decided) == (file in theirs), file
