"""Batches and the parts of attention: derived from any source, and given up if they fail."""

import ctypes
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_vllm
from support.runs import Project

from vllm_forge.backends.cpu import cxx, steps
from vllm_forge.wheels import elf

NAMES = st.from_regex(r"[a-z]{1,6}_[0-9]", fullmatch=True)
DECLARATIONS = (
    "static int {}(int x) {{ int local = 1; return x + local; }}",
    "namespace {{ template <typename T, int N = 4> struct {} {{ int member; }}; }}",
    "constexpr int {} = compute(3);",
    "namespace a::b {{ using {} = std::pair<int, float>; }}",
    'extern "C" {{ float {}[] = {{1, 2}}; }}',
    "enum class {} : int {{ first, second }};",
    "template <class T> std::vector<T> {}(const T& x) noexcept {{ return {{x}}; }}",
)
NOISE = ("// int no(); {", "/* } int no; */", 'static_assert(1\'000, "int no; { //");', "")


@given(
    st.dictionaries(NAMES, st.tuples(st.sampled_from(DECLARATIONS), st.sampled_from(NOISE))),
    st.sampled_from(["\n", "\r\n"]),
)
def test_the_names_of_a_file_are_found(parts, newline):
    lines = (line for name, (form, noise) in parts.items() for line in (form.format(name), noise))
    found = cxx.Outline(newline.join(lines))
    assert (found.declared, found.is_contained) == (set(parts), True)
    assert "no" not in found.words


@given(st.text(alphabet="ab_1 \n\\{}()<>;=:#\"'/*R"))
def test_any_text_has_an_outline(text):
    found = cxx.Outline(text)
    assert found.declared.union(found.functions, *found.defined) <= found.words
    assert all(name in found.code for name in (*found.macros, *found.includes))
    assert {found.has_state, found.is_contained} <= {True, False}


def derived(tmp_path, **files):
    tiny_vllm.write(
        tmp_path, {f"csrc/cpu/{n.replace('_', '.')}": text for n, text in files.items()}
    )
    return [[Path(name).stem for name in step] for step in steps.derive(tmp_path).files]


def test_small_files_share_a_step_and_a_long_one_goes_first(tmp_path):
    long = "void z(int n) { switch (n) {" + "".join(f"case {n}:" for n in range(60)) + "; } }"
    found = derived(tmp_path, a_cpp="int a();", b_cpp="int b();", z_cpp=long)
    assert found == [["z"], ["a", "b"]]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("static int helper() { return 1; }", "static int helper() { return 2; }"),
        ("static float exp(int) { return 0; }", "float b() { return exp(1); }"),
        ("#define BLOCK 32", "template <int BLOCK> void b();"),
        ('#include "fast.h"', "#ifdef FAST\nint b();\n#endif"),
        ('#include "fast.h"', "static int quick();"),
        ("using namespace std;", "int b();"),
        ("#undef NDEBUG", "int b();"),
        ("#define CPU_CAPABILITY_AVX2\n#include <vec.h>", "int b();"),
        ('#pragma GCC optimize("fast-math")', "int b();"),
        ("#if A\nvoid a() {\n#else\nvoid a(int) {\n#endif\n}", "int b();"),
    ],
)
def test_a_file_that_could_change_another_is_kept_from_it(tmp_path, first, second):
    found = derived(tmp_path, a_cpp=first, b_cpp=second, fast_h="#define FAST\nint quick();")
    assert sorted(found) == [["a"], ["b"]]


def test_an_edited_file_leaves_its_batch_and_the_others_stay():
    whole = steps.Steps((("a", "b", "c"), ("d", "e")), splits_attention=True)
    assert whole.apart({"b"}).files == (("a", "c"), ("b",), ("d", "e"))


@pytest.fixture
def project(tmp_path, warm_cache, tiny_index):
    return Project(tmp_path, warm_cache)


def kernels(project):
    """The library of a new build, loaded."""
    wheel = next(Path(project.build()["path"]).glob("*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder := project.folder / wheel.stem)
    for library in ("libc10.so", "libtorch_cpu.so"):
        ctypes.CDLL(next(project.cache.glob(f"torch/*/torch/lib/{library}")), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(folder / "vllm/_C_AVX2.abi3.so")


@pytest.mark.toolchain
def test_a_batch_that_does_not_compile_falls_back_to_its_files(project):
    for number, name in enumerate(("block_table", "input_batch")):
        # No reader of the text can see that both files have a `twin`.
        project.append(
            f"csrc/cpu/{name}.cpp",
            f"#define HIDE{number}(a, b) static int a##b = {number + 5};\nHIDE{number}(tw, in)\n"
            f'extern "C" int {name}() {{ return twin; }}',
        )
    project.build()
    assert "did not compile as a batch, so each is compiled alone: " in project.said
    assert {"block_table.cpp.o", "input_batch.cpp.o"} <= set(project.compiled())
    project.build()
    assert "batch" not in project.said


@pytest.mark.toolchain
@pytest.mark.parametrize(("call", "warns"), [("at::gelu()", False), ("CALL(ge, lu)", True)])
def test_an_operator_that_no_text_names_is_compiled_with_the_whole_lists(project, call, warns):
    project.append(
        "csrc/cpu/block_table.cpp",
        "#include <torch/all.h>\n#define CALL(a, b) at::a##b()\n"
        f'extern "C" int nine() {{ return {call}; }}',
    )
    assert kernels(project).nine() == 9
    assert ("calls torch's `gelu` in a way that we did not see" in project.said) == warns
    assert "batch" not in project.said


@pytest.mark.toolchain
def test_an_operator_that_torch_lacks_is_the_sources_own_error(project):
    project.append(steps.ATTENTION, "int nine() { return at::gleu(); }")
    running = project.start()
    _, said = running.communicate(timeout=300)
    assert running.returncode
    assert "gleu" in said
    assert "with all operators" not in said


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("change", "parts", "warns"),
    [
        ({}, 3, False),
        # A type that vLLM's usual dispatch does not name is in no part, so the link fails.
        ({"VLLM_DISPATCH_FLOATING_TYPES": "DISPATCH_WITH_DOUBLE"}, 3, True),
        ({"// before": "#define SCALE 2"}, 0, False),
    ],
)
def test_attention_is_split_and_keeps_every_kernel(project, change, parts, warns):
    files = dict(tiny_vllm.SPLIT_ATTENTION)
    for old, new in change.items():
        files[steps.ATTENTION] = files[steps.ATTENTION].replace(old, new)
    files["csrc/cpu/dispatch.h"] += f"// {project.mark}\n"  # so that no part is left from before
    tiny_vllm.write(project.source, files)
    lists = project.source / "CMakeLists.txt"
    generating = '"#include <cpu/dispatch.h>")\ninclude_directories(csrc'
    lists.write_text(lists.read_text().replace('"// generated"', generating))
    run = kernels(project).attention
    assert (steps.COMPILED_WHOLE.format(steps.ATTENTION) in project.said) == warns
    assert sum(f"cpu_attn.cpp.{n}.cpp.o" in project.compiled() for n in range(9)) == parts
    for dtype, size in enumerate((4, 2, 2)):
        assert [run(dtype, 32, 0), run(dtype, 64, 1)] == [32 * size, 64 * size + 1]


LONG = (
    "template <int N> int kernel(int n) { switch (n) {"
    + "".join(f"case {n}:" for n in range(80))
    + """ return N; } return 0; }
int helper() { return 100; }
extern "C" int first(int n) { return helper() + kernel<1>(n); }
extern "C" int second(int n, int more = 0) { return helper() + kernel<2>(n) + more; }
extern "C" int third() { return 3; }
"""
)


@pytest.mark.parametrize(
    ("added", "is_halved"),
    [
        ("", True),
        ("constexpr int size = 3; using Row = int[3]; static int small() { return 1; }", True),
        ("struct Tile { static constexpr int rows = 2; static void apply(int x) {} };", True),
        ("static int calls;", False),
        ("namespace { std::vector<int> buffer(64); }", False),
        ("int table[] = {1, 2};", False),
        ("inline int& calls() { static int count = 0; return count; }", False),
        ("inline auto& pool() { static Pool pool(4); if (pool) {} return pool; }", False),
        ("inline char* scratch() { thread_local char bytes[64]; return bytes; }", False),
        ('#include "calls.h"', False),
    ],
)
def test_a_long_file_is_halved_unless_its_functions_share_a_variable(tmp_path, added, is_halved):
    derived(tmp_path, long_cpp=f"{added}\n{LONG}", calls_h="int third();")
    functions = {"helper": True, "first": False, "second": False, "third": False}
    assert steps.derive(tmp_path).halved == ({"csrc/cpu/long.cpp": functions} if is_halved else {})


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("added", "warns"),
    [
        ("", False),
        ("int (*taken())(int) { return first; }", True),
        ("#define MAKE int made() { return 1; }\nMAKE\ntemplate <int> struct Last {};", True),
    ],
)
def test_the_halves_of_a_file_keep_every_function(project, added, warns):
    project.append("csrc/cpu/block_table.cpp", f"{LONG}// {project.mark}\n{added}")
    wheel = next(Path(project.build("--isa", "avx512-amx")["path"]).glob("*.whl"))
    assert (steps.COMPILED_WHOLE.format("csrc/cpu/block_table.cpp") in project.said) == warns
    assert "block_table.cpp.1.cpp.o" in project.compiled() or warns
    with zipfile.ZipFile(wheel) as archive:
        library = Path(archive.extract("vllm/_C.abi3.so"))
    assert {"first", "second", "third", "_Z6helperv"} <= elf.exports(library)


AMX = """
template <typename q_buffer_t, typename kv_cache_t>
class TileGemm224 {
  static void gemm(int m) { TORCH_CHECK(false, "Unsupported"); }
};
template <typename kv_cache_t>
class TileGemm224<c10::BFloat16, kv_cache_t> {
  static void gemm(int m) { multiply(m); }
};
using q_buffer_t = scalar_t;
attention<TileGemm224<q_buffer_t, kv_cache_t>> iteration;
"""


@pytest.mark.parametrize(
    ("old", "new", "is_dead"),
    [
        ("", "", True),
        ("using q", "template <> class TileGemm224<c10::Half, c10::Half> {};\nusing q", False),
        ('TORCH_CHECK(false, "Unsupported")', "widen(m)", False),
        ("= scalar_t", "= c10::BFloat16", False),
        ("using q", "attention<TileGemm82<kv_cache_t>> other;\nusing q", False),
    ],
)
def test_amx_loops_are_left_out_only_while_they_can_only_throw(tmp_path, old, new, is_dead):
    tiny_vllm.write(tmp_path, {"csrc/cpu/cpu_attn_amx.hpp": AMX.replace(old, new)})
    assert steps.amx_needs_bfloat16(tmp_path) == is_dead
