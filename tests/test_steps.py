"""Batches, the parts of attention and the precompiled header hold only for code that we checked."""

import ctypes
import math
import zipfile
from contextlib import suppress

import pytest
import tomli_w
from support import tiny_vllm
from support.runs import Project

from vllm_forge import pipeline
from vllm_forge.backends.cpu.compile import failures, seen, step_check, steps
from vllm_forge.commands.build import open_job

FIRST, SECOND = "csrc/cpu/block_table.cpp", "csrc/cpu/input_batch.cpp"
HAZARDS = {
    "overload": (
        "inline float half_of(int n) { return n / 2; }",
        "inline float half_of(float x) { return x / 2; }",
        'extern "C" float first() { return half_of(3); }',
        'extern "C" float second() { return half_of(3); }',
        1.5,
    ),
    "pragma": (
        '#pragma GCC optimize("fast-math")',
        "",
        'extern "C" float first() { return 0; }',
        'extern "C" float second() { volatile float z = 0; float x = z / z; return x != x; }',
        1,
    ),
    "variable": (
        "static int calls;",
        '#include "a.h"',
        'extern "C" float first() { return ++calls; }',
        'extern "C" float second() { return ++calls; }',
        1,
    ),
}
"""Two headers, the code of two files, and what the second gives after the first was called."""


def files_of(hazard):
    a, b, first, second, _ = HAZARDS[hazard]
    return {
        "csrc/cpu/a.h": f"#pragma once\n{a}\n",
        "csrc/cpu/b.h": f"#pragma once\n{b}\n",
        FIRST: f'#include "a.h"\n{first}\n',
        SECOND: f'#include "b.h"\n{second}\n',
    }


@pytest.mark.toolchain
@pytest.mark.parametrize("hazard", [*HAZARDS, None])
def test_the_check_of_a_release_finds_a_batch_that_changes_a_result(toolchain, tmp_path, hazard):
    harmless = {FIRST: "static int a = 1; int f() { return ++a; }", SECOND: "double g = 2.5;"}
    tiny_vllm.write(tmp_path, files_of(hazard) if hazard else harmless)
    lines = [f'#include "{tmp_path / name}"\n' for name in (FIRST, SECOND)]
    command = [toolchain.tool("g++"), *step_check.UNOPTIMISED]
    batch, *alone = (step_check.meaning(command, text) for text in ("".join(lines), *lines))
    assert bool(list(step_check.batch_problems(batch, alone))) == bool(hazard)


@pytest.fixture
def project(tmp_path, warm_cache, tiny_index):
    return Project(tmp_path, warm_cache)


@pytest.fixture
def record(project, tmp_path, monkeypatch):
    """Takes the project as it is for a release that we have seen."""

    def write(*groups):
        found = steps.Kernels(project.source)
        rows = [{"files": files, "fingerprint": found.fingerprint(files)} for files in groups]
        table = {"schema_version": 1, "release": "0.35.0", "steps": rows}
        table["openings"] = [found.opening(file) for file in found.sources]
        monkeypatch.setattr(seen, "FOLDER", tmp_path / "seen")
        tiny_vllm.write(seen.FOLDER, {"0.35.0.toml": tomli_w.dumps(table)})

    return write


@pytest.fixture
def kernels(project, context):
    """The library of a new build, loaded."""

    def build():
        options = {"target": "cpu-x86", "isa": "avx2", "smoke": "audit"}
        ctx = context(cache=project.cache, source=str(project.source), **options)
        wheel = next(pipeline.build(*open_job(ctx))[0].glob("*.whl"))
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder := project.folder / wheel.stem)
        for path in sorted(project.cache.glob("torch/*/torch/lib/*.so")):
            with suppress(OSError):  # Arm's may be among them
                ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        return ctypes.CDLL(folder / "vllm/_C_AVX2.abi3.so")

    return build


@pytest.mark.toolchain
@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_batch_ends_with_a_change_to_one_of_its_headers(project, record, kernels, hazard):
    files = files_of(hazard)
    tiny_vllm.write(project.source, files | {"csrc/cpu/a.h": ""})
    record([FIRST, SECOND])
    tiny_vllm.write(project.source, files)
    library = kernels()
    library.first()
    library.second.restype = ctypes.c_float
    assert math.isclose(library.second(), HAZARDS[hazard][-1])


@pytest.mark.parametrize(
    ("file", "added", "holds"),
    [
        (FIRST, "// a comment", True),
        ("csrc/cpu/activation.cpp", "int elsewhere;", True),
        (FIRST, "int more;", False),
        ("csrc/deep/inner.h", "int more;", False),
        ("csrc/cpu/inner.h", "// found before the other one", False),
        ("csrc/other/inner.h", "// may be found before the other one", False),
        ("CMakeLists.txt", "add_compile_definitions(FAST)", False),
    ],
)
def test_a_batch_holds_only_for_the_text_that_was_checked(project, record, file, added, holds):
    files = {FIRST: '#include "a.h"\n', "csrc/cpu/a.h": '#include "inner.h"\n'}
    tiny_vllm.write(project.source, files | {"csrc/deep/inner.h": ""})
    record([FIRST, SECOND])
    (project.source / file).parent.mkdir(exist_ok=True)
    project.append(file, added)
    known = seen.Seen.model_validate(seen.tomli.loads((seen.FOLDER / "0.35.0.toml").read_text()))
    expected = ((FIRST, SECOND),) if holds else ((FIRST,), (SECOND,))
    assert steps.proven(project.source, known).files == expected


@pytest.mark.toolchain
def test_a_macro_before_torchs_headers_reaches_them(project, record, kernels):
    """The precompiled header would be read first."""
    code = '#include <torch/all.h>\nextern "C" int nine() { return at::nine(); }\n'
    tiny_vllm.write(project.source, {FIRST: "#include <torch/all.h>\n"})
    record()
    tiny_vllm.write(project.source, {FIRST: f"#define gelu nine\n{code}int gelu();"})
    assert kernels().nine() == 9


@pytest.mark.toolchain
@pytest.mark.parametrize(("added", "parts"), [("", 3), ("static int calls;", 0)])
def test_attention_is_split_only_as_it_was_checked(project, record, kernels, added, parts):
    files = dict(tiny_vllm.SPLIT_ATTENTION)
    files["csrc/cpu/dispatch.h"] += f"// {project.mark}\n"  # so that no part is left from before
    tiny_vllm.write(project.source, files)
    lists = project.source / "CMakeLists.txt"
    generating = '"#include <cpu/dispatch.h>")\ninclude_directories(csrc'
    lists.write_text(lists.read_text().replace('"// generated"', generating))
    for file in (FIRST, SECOND):
        project.append(file, f"// {project.mark}")
    record([steps.ATTENTION], [FIRST, SECOND])
    project.append("csrc/cpu/dispatch.h", added)
    run, compiled = kernels().attention, project.compiled()
    assert sum(f"cpu_attn.cpp.{n}.cpp.o" in compiled for n in range(9)) == parts
    assert ("block_table.cpp.o" in compiled, "input_batch.cpp.o" in compiled) == (True, False)
    for dtype, size in enumerate((4, 2, 2)):
        assert [run(dtype, 32, 0), run(dtype, 64, 1)] == [32 * size, 64 * size + 1]


OURS = "recipe/tuning/attention/cpu/cpu_arch_macros.h"
THROUGH_OURS = f"In file included from {OURS}:6,\n                 from source/csrc/cpu/a.cpp:1:\n"


@pytest.mark.parametrize(
    ("output", "blamed"),
    [
        (f"{THROUGH_OURS}source/csrc/cpu/b.h:3:1: warning: w\nsource/c.cpp:1:2: error: e", []),
        (f"{THROUGH_OURS}source/csrc/cpu/cpu_arch_macros.h:3:1: error: e", []),
        (f"{OURS}:9:1:   required from here\na.h:3:1: warning: w\nc.cpp:1:2: error: e", []),
        (f"{OURS}:9:1: warning: w\nc.cpp:1:2: error: e", []),
        (f"{OURS}:9:1: error: e", ["attention"]),
        (f"{OURS}:9:1:   required from here\na.h:3:1: error: e", ["attention"]),
        (f"{THROUGH_OURS}recipe/tuning/include/forge/tile.h:3:1: fatal error: e", ["attention"]),
    ],
)
def test_an_addition_is_blamed_only_for_its_own_errors(output, blamed):
    blame = failures.Blame()
    for line in output.splitlines():
        blame.read(line)
    assert blame.names == blamed


@pytest.mark.toolchain
@pytest.mark.parametrize(("call", "warns"), [("at::gelu()", False), ("CALL(ge, lu)", True)])
def test_an_operator_that_no_text_names_is_compiled_with_the_whole_lists(
    project, kernels, capsys, call, warns
):
    project.append(
        "csrc/cpu/block_table.cpp",
        "#include <torch/all.h>\n#define CALL(a, b) at::a##b()\n"
        f'extern "C" int nine() {{ return {call}; }}',
    )
    assert kernels().nine() == 9
    assert ("calls torch's `gelu` in a way that we did not see" in capsys.readouterr().err) == warns


@pytest.mark.toolchain
def test_an_operator_that_torch_lacks_is_the_sources_own_error(project):
    project.append(steps.ATTENTION, "int nine() { return at::gleu(); }")
    running = project.start()
    _, said = running.communicate(timeout=300)
    assert running.returncode
    assert "gleu" in said
    assert "with all operators" not in said
