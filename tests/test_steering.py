"""Our steps find their places by name, and stop the build if they do not take effect."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from support import tiny_vllm
from support.listed import NEWEST

from vllm_forge.sources import syntax, tree
from vllm_forge.sources.edits import Edit, NotFound

X86 = ("--target=cpu-x86", "--isa=avx2")
ARM = ("--target=cpu-aarch64", "--onednn=none")
NEIGHBOURS = st.sampled_from(["", "# é\n", "x = 1\n", "def f(): return 'module'\n", "\n\n"])
BODIES = st.sampled_from(
    [" return 'theirs'", "\n\t\t'Doc.'\n\t\treturn 'theirs'", "\n\t\t# why\n\t\treturn 'theirs'"]
)


@given(NEIGHBOURS, NEIGHBOURS, BODIES, st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_an_edit_is_blind_to_its_neighbours(tmp_path_factory, before, after, body, ending, bom):
    folder = tmp_path_factory.mktemp("edit")
    code = f"'Doc.'\n{before}class C:\n\tdef f(self):{body}\n\tdef g(self): return 'g'\n{after}"
    (folder / "m.py").write_text(code.rstrip(), "utf-8-sig" if bom else "utf-8", newline=ending)
    syntax.apply(Edit(module="m", function="C.f", first="y = 'ours'\nreturn y"), folder)
    syntax.apply(Edit(module="m", first="from __future__ import annotations", last="z = 1"), folder)
    names = {}
    exec((folder / "m.py").read_bytes(), names)
    assert (names["C"]().f(), names["C"]().g(), names["z"]) == ("ours", "g", 1)
    assert names["__doc__"] == "Doc."


def test_syntax_newer_than_this_python_is_edited_too():
    Path("m.py").write_text(
        "type T = int\ndef f[A](a):\n    try: pass\n    except* OSError: pass\n"
    )
    syntax.apply(Edit(module="m", function="f", first="return 1"), Path())
    assert "(a):\n    return 1\n" in Path("m.py").read_text()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"module": "absent"}, "no module absent"),
        ({"module": "*", "function": "*.renamed"}, "has a function \\*.renamed"),
        ({"function": "C.renamed", "if_present": True}, "m.py has no function C.renamed"),
        ({"function": "C.renamed"}, "m.py has no function C.renamed"),
        ({"function": "C.f", "remove_parameter": "size"}, "no parameter size"),
        (
            {"function": "C.f", "remove_refusal": "a and b"},
            "no refusal .* only `a and b`",
        ),
        ({"function": "C.f", "replace": ("b", "c")}, "does not have `b` exactly once"),
        ({"function": "C.f", "replace": ("a", "c")}, "does not have `a` exactly once"),
    ],
)
def test_an_edit_names_what_it_does_not_find(edit, named):
    Path("m.py").write_text("class C:\n    def f(a):\n        if a:\n            raise OSError\n")
    with pytest.raises(NotFound, match=named):
        syntax.apply(Edit(**{"module": "m"} | edit), Path())


def test_an_edit_follows_a_method_to_any_class_of_a_package():
    other = "class Other:\n    def g(self): return 'g'\n"
    tiny_vllm.write(
        Path("p"), {"a/m.py": f"{other}class New:\n    def f(self): ...\n", "b.py": other}
    )
    syntax.apply(Edit(module="p.*", function="*.f", first="return 'ours'"), Path())
    syntax.apply(Edit(module="p.removed", first="x = 1", if_present=True), Path())
    names = {}
    exec(Path("p/a/m.py").read_text(), names)
    assert (names["New"]().f(), names["Other"]().g()) == ("ours", "g")
    assert Path("p/b.py").read_text() == other


def test_a_release_file_may_name_a_patch_by_its_former_ending():
    assert tree.covers("0.23/load-variant.patch", Version("0.35.0"))


@pytest.mark.toolchain
@pytest.mark.usefixtures("tiny_index")
@pytest.mark.parametrize(
    ("words", "file", "old", "new", "step"),
    [
        (X86, "vllm/platforms/cpu.py", "import_kernels", "load_kernels", "load-variant"),
        (X86, "vllm/platforms/cpu.py", "_is_avx512_supported", "has_avx512", "cpu-probes"),
        (X86, "csrc/cpu/dnnl_helper.cpp", "a_storage", "storage", "onednn-public-api"),
        (X86, "CMakeLists.txt", "CPUINFO", "CPU_FLAGS", "cpuinfo"),
        (X86, "CMakeLists.txt", "_C_AVX2", "_C_V3", "kernel-targets"),
        (X86, "CMakeLists.txt", "FetchContent_MakeAvailable(oneDNN)", "", "onednn"),
        (X86, "CMakeLists.txt", "-mavx2", "-march=x86-64-v3", "compiler-flags"),
        (X86, "CMakeLists.txt", "-mavx2", "-mavx", "compiler-flags"),
        (ARM, "CMakeLists.txt", "+dotprod", "+dotprod+sve", "compiler-flags"),
        (ARM, "CMakeLists.txt", "ACL_ROOT_DIR", "ACL_HOME", "acl"),
    ],
)
def test_a_step_that_does_not_take_effect_is_named(
    forge, warm_cache, monkeypatch, words, file, old, new, step
):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    path = tiny_vllm.fork(Path("fork")) / file
    path.write_text(path.read_text().replace(old, new))
    done = forge("build", *words, "--source=fork", "--smoke=audit", "--json")
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, f"step `{step}`" in error["message"]) == (5, True), error
    assert not error["log"] or "object CMakeFiles/_C" not in Path(error["log"]).read_text()


@pytest.mark.toolchain
@pytest.mark.usefixtures("tiny_index")
def test_the_backtest_finds_the_release_that_our_steps_do_not_fit(
    forge, warm_cache, server, monkeypatch
):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    assert (
        forge("env", *X86, "--smoke=audit", "--source", tiny_vllm.fork(Path("a"))).returncode == 0
    )
    for version in ("0.24.9", "98.0", "99.0"):
        path = tiny_vllm.fork(Path(f"vllm-{version}"), version) / "vllm/platforms/cpu.py"
        if version == "99.0":
            path.write_text(path.read_text().replace("import_kernels", "load_kernels"))
        archive = shutil.make_archive(f"vllm-{version}", "gztar", ".", f"vllm-{version}")
        server.offer("simple", "vllm", Path(archive))
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{server.url}/simple")
    done = forge("backtest", "--target=cpu-x86", "--json")
    rows = [(r["vllm"], r["recipe"], r["status"]) for r in json.loads(done.stdout)["releases"]]
    assert rows == [
        ("0.24.9", "0.23.0", "passed"),
        ("98.0", NEWEST, "passed"),
        ("99.0", NEWEST, "failed"),
    ], done.stderr
    assert (done.returncode, "vLLM has changed there" in done.stderr) == (5, True)
