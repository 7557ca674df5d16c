"""On the real source, each step of ours keeps a change to the code beside it, or reports it."""

import ast
import builtins
import re
import runpy
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from support import tiny_vllm
from support.listed import NEWEST

from vllm_forge import data
from vllm_forge.backends.cpu import plan as planning
from vllm_forge.backends.cpu import recipe, request
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.compile import probes, seen, source_changes, steps, tuning
from vllm_forge.cli.terminal import Plain
from vllm_forge.context import Context
from vllm_forge.matrix import catalog
from vllm_forge.sources import edits, origin, syntax, tree

pytestmark = pytest.mark.toolchain
LISTED = [each.version for each in cpu.releases(cpu.targets()["cpu-x86"])]
TRAP, MARK = "__builtin_trap();", "users_line()"
VEC, TYPES = "csrc/cpu/cpu_attn_vec.hpp", "csrc/cpu/cpu_types_x86.hpp"
LAYERS, PLATFORM = "vllm/model_executor/layers/utils.py", "vllm/platforms/cpu.py"
LINEAR = "vllm/model_executor/kernels/linear"
METHODS = "vllm/model_executor/layers/quantization"
COMPRESSED = "compressed_tensors/compressed_tensors_moe/compressed_tensors_moe"


def after(pattern, code):
    def change(text):
        changed, count = re.subn(pattern, lambda m: f"{m[0]}{code}", text, count=1, flags=re.S)
        assert count, pattern
        return changed

    return change


def in_body(name):
    return after(rf"\b{name}\([^;{{]*\{{", TRAP)


def in_python(name):
    """At the start of each function with this name."""

    def change(text):
        lines, nodes = text.splitlines(keepends=True), ast.walk(ast.parse(text))
        firsts = [n.body[0] for n in nodes if isinstance(n, ast.FunctionDef) and n.name == name]
        assert firsts, name
        for first in firsts:
            start = min(each.lineno for each in (first, *getattr(first, "decorator_list", ())))
            lines[start - 1] = f"{' ' * first.col_offset}{MARK}\n{lines[start - 1]}"
        return "".join(lines)

    return change


def appended(code):
    return lambda text: f"{text}\n{code}\n"


REPORTED = {
    "exp": [
        ("csrc/cpu/cpu_attn_impl.hpp", after(r"= std::tanh\(\w+\[k\]\);", TRAP)),
        ("csrc/cpu/cpu_fused_moe_activations.hpp", after(r"vec\) \{(?= return vec.exp)", TRAP)),
        (TYPES, in_body("FP32Vec8 exp")),
        ("csrc/cpu/layernorm.cpp", appended("#ifndef DEFINE_FAST_EXP\nint mine;\n#endif")),
    ],
    "attention": [
        (VEC, in_body("load_b_pair_vec")),
        (VEC, in_body("void gemm_micro")),
        (VEC, after(r'#include "cpu_attn_impl.hpp"\n', '#include "mine/overloads.h"\n')),
        (VEC, after(r"namespace \{\n", '#pragma GCC optimize("fast-math")\n')),
        (VEC, after(r"namespace \{\n", "SPECIALISE(float)\n")),
        (VEC, after(r"namespace \{\n", "#if A\nvoid f(int) {\n#else\nvoid f() {\n#endif\n}\n")),
        ("csrc/cpu/cpu_attn_fp8.hpp", appended("inline Pair load_b_pair_vec(const float*) {}")),
        (TYPES, in_body("void fma")),
    ],
    "experts": [
        ("csrc/cpu/micro_gemm/cpu_micro_gemm_vec.hpp", in_body("void gemm_micro")),
        ("csrc/cpu/utils.hpp", appended("template <> struct VecTypeTrait<short> {};")),
    ],
    "products": [
        (LAYERS, in_python("dispatch_cpu_unquantized_gemm")),
        (LAYERS, in_python("check_cpu_sgl_kernel")),
        (LAYERS, appended("from mine import dispatch_cpu_unquantized_gemm")),
        (LAYERS, appended("syntax of a later Python")),
        (LAYERS, appended("cpu_ops.onednn_mm = mine")),
        ("vllm/_cpu_ops.py", in_python("onednn_mm")),
        ("csrc/cpu/dnnl_kernels.cpp", in_body("void onednn_mm")),
        ("csrc/cpu/dnnl_helper.cpp", in_body("MatMulPrimitiveHandler::execute")),
    ],
    "four-bit": [
        (f"{LINEAR}/mixed_precision/cpu.py", in_python("apply_weights")),
        (f"{LINEAR}/mixed_precision/cpu.py", in_python("_get_isa_hint")),
        ("vllm/_cpu_ops.py", in_python("cpu_gemm_wna16")),
        ("csrc/cpu/cpu_wna16.cpp", in_body("void dequant")),
    ],
    "eight-bit": [
        (f"{LINEAR}/int8/cpu.py", in_python("_apply_weights_onednn")),
        ("csrc/cpu/dnnl_kernels.cpp", in_body("void onednn_scaled_mm")),
    ],
    "formats": [
        (f"{LINEAR}/fp8/pytorch.py", in_python("apply_scaled_mm")),
        (f"{METHODS}/auto_gptq.py", in_python("_setup_kernel")),
        (f"{METHODS}/auto_awq.py", in_python("get_fused_moe_quant_config")),
        (f"{METHODS}/mxfp4.py", in_python("apply")),
        (f"{METHODS}/{COMPRESSED}_w8a8_int8.py", in_python("process_weights_after_loading")),
        (f"{METHODS}/{COMPRESSED}_w8a8_fp8.py", in_python("process_weights_after_loading")),
    ],
    "sampling": [("csrc/cpu/sampling/common.h", in_body("float gumbel_noise32"))],
    "norms": [("vllm/ir/ops/layernorm.py", in_python("rms_norm"))],
    "replay": [
        ("vllm/model_executor/models/qwen3.py", in_python("forward")),
        ("vllm/model_executor/models/transformers/fusers/glu.py", in_python("forward")),
        ("vllm/v1/attention/backends/cpu_attn.py", in_python("do_kv_cache_update")),
    ],
    "features": [
        ("vllm/v1/worker/cpu_worker.py", in_python("init_device")),
        ("vllm/config/vllm.py", in_python("_get_standalone_cpu_model_runner_unsupported_features")),
        ("vllm/v1/worker/cpu/model_states/default.py", in_python("dummy_inputs_embeds")),
    ],
    "soft-cap": [("csrc/cpu/cpu_attn_impl.hpp", after(r"inv_vec = ones_vec / vec;", TRAP))],
    "amx-only-bfloat16": [
        (f"{LINEAR}/int8/cpu.py", in_python("_apply_weights_sgl")),
        ("vllm/v1/attention/backends/mla/amx_mla.py", in_python("get_name")),
        ("csrc/cpu/sgl-kernels/decode.cpp", in_body("void decode_attention_cpu")),
    ],
    "amx-dead-code": [
        ("csrc/cpu/cpu_attn_amx.hpp", appended("template <> struct TileGemm224<c10::Half, X> {};")),
        ("csrc/cpu/cpu_attn_vec16.hpp", appended("template <> struct TileGemm122<float, X> {};")),
    ],
    "onednn-public-api": [("csrc/cpu/dnnl_helper.cpp", in_body("get_runtime_memory_ptr"))],
    "optional-onednn": [
        ("csrc/cpu/torch_bindings.cpp", after(r"&onednn_mm\);", 'ops.def("mine", &mine);')),
        ("csrc/cpu/dnnl_kernels.cpp", in_body("void static_scaled_int8_quant")),
    ],
    "onednn-options": [("cmake/cpu_extension.cmake", after("MATMUL;REORDER", ";SOFTMAX"))],
}
"""For each step, changes that it would hide. Each has to be reported by itself."""
KEPT = {
    "load-variant",
    "x86-without-triton",
    "slot-mapping-without-triton",
    "rotary-heads",
    "lfm2-own-head",
    "int8-without-vnni",
    "expert-bias",
    "quantize",
    "waiting",
    "four-bit-limits",
    "compile-cache",
    "usable-memory",
}
"""These edit a function, and let all of its lines run."""
ADD_ONLY = {"fma", "rounding", "lazy-llguidance", "prefetch", "quantized"}
"""A flag, a call around a value in lines that must match, an import, a hint, and new operators."""


def named_edits():
    files = [*data.PATCHES.glob("*/*.toml"), *tuning.FOLDER.glob("*/edits.toml")]
    for path in sorted(files):
        name = path.parent.name if path.stem == "edits" else path.stem
        for edit in edits.read(path).edits:
            if edit.function:
                yield pytest.param(name, edit, id=f"{name}-{edit.function}")


def test_no_step_escapes_these_tests():
    ours = {path.stem for path in data.PATCHES.glob("*/*")} | {*tuning.table(), *seen.replaced()}
    assert sorted(ours) == sorted([*REPORTED, *KEPT, *ADD_ONLY])
    assert REPORTED.keys() == seen.replaced().keys()
    assert ADD_ONLY.isdisjoint(each.values[0] for each in named_edits())
    assert not [name for name in ADD_ONLY if list(tuning.FOLDER.glob(f"{name}/cpu/**/*.*"))]


@pytest.fixture(scope="module")
def sources(warm, tmp_path_factory):
    """Copies of the parts of a release that our steps read."""
    ctx, made = Context(warm.settings, Plain()), {}

    def get(version=NEWEST):
        if version not in made:
            archive = origin.released("vllm", catalog.release(version).source)
            whole, made[version] = (
                tree.unpacked(ctx, archive.fetch(ctx)),
                tmp_path_factory.mktemp("v"),
            )
            for part in ("csrc", "cmake", "vllm"):
                shutil.copytree(whole / part, made[version] / part)
            shutil.copy(whole / "CMakeLists.txt", made[version])
        return made[version]

    return get


@pytest.fixture
def plan_for(context):
    def make(version=NEWEST, step=None):
        is_arm = step == "optional-onednn"
        ctx = context(target="cpu-aarch64" if is_arm else "cpu-x86", vllm=version)
        asked = request.from_settings(ctx.settings, ctx.host)
        return planning.make(asked, "3.12", "none" if is_arm else "prebuilt")

    return make


@contextmanager
def changed(path, change):
    before = path.read_text()
    path.write_text(change(before))
    try:
        yield
    finally:
        path.write_text(before)


@pytest.mark.parametrize("version", LISTED)
def test_a_listed_release_gets_every_shortcut(sources, plan_for, version):
    known = seen.nearest(plan_for(version).release)
    assert (known.release, seen.changes(sources(version), known, seen.replaced())) == (version, {})
    proven = steps.proven(sources(version), known)
    assert proven.files == tuple(step.files for step in known.steps)
    assert proven.splits_attention
    assert list(proven.precompiled) == steps.Kernels(sources(version)).sources


@pytest.mark.parametrize(
    ("step", "file", "change"), [(n, *case) for n, cases in REPORTED.items() for case in cases]
)
def test_a_change_to_what_a_step_stands_in_for_is_reported(sources, plan_for, step, file, change):
    plan = plan_for(step=step)
    with changed(sources() / file, change):
        found = source_changes.find(plan, sources())
    fitted = plan.without(found.misfits)
    assert file in {**fitted.tuning.left_out, **fitted.left_out}[step]
    assert step not in fitted.tuning.applied
    assert step != "amx-dead-code" or not found.steps.splits_attention


@pytest.mark.parametrize(
    ("file", "change"),
    [
        (VEC, lambda text: text.replace("{\n", "{ /* why */ // so\n\n").replace("\n", "\r\n")),
        (VEC, after(r"#define CPU_ATTN_VEC_HPP\n", "#include <cstdio>\n")),
        (VEC, in_body("void reshape_and_cache")),
        (TYPES, after(r"struct FP32Vec16 [^{]*\{", "FP32Vec16 mine() const { return *this; }")),
        ("csrc/cpu/cpu_types_arm.hpp", appended("struct FP32Vec16 { int mine; };")),
        (LAYERS, lambda text: "\ufeff# why\n" + ast.unparse(ast.parse(text))),
        (LAYERS, in_python("default_unquantized_gemm")),
        (LAYERS, appended("import mine\nfrom vllm import more")),
    ],
)
def test_a_change_beside_that_code_costs_no_tuning(sources, plan_for, file, change):
    with changed(sources() / file, change):
        # A replayed step leaves out all the Python of a file that it runs.
        assert source_changes.find(plan_for(), sources()).misfits.keys() <= {"replay"}


def test_replay_trusts_only_the_files_that_the_build_compares():
    module = ast.parse((tuning.FOLDER / "replay/_cpu_replay.py").read_bytes())
    seen_files = next(n.value for n in module.body if ast.unparse(n).startswith("SEEN ="))
    assert ast.literal_eval(seen_files) == seen.replaced()["replay"].code


class Anything(dict):
    """The globals of a function that runs without torch."""

    def __missing__(self, name):
        return self.setdefault(name, getattr(builtins, name, None) or MagicMock(name=name))


def run_alone(path, name, arguments):
    """Whether the function gets to the user's line, when it runs with stand-ins for all else."""
    nodes = (each for each in ast.walk(ast.parse(path.read_bytes())) if hasattr(each, "body"))
    function = next(
        each for each in nodes if MARK in ast.unparse(each) and getattr(each, "name", "") == name
    )
    # The run ends at that line: a later loop over a stand-in's attributes would never end.
    line = MagicMock(side_effect=StopIteration)
    function.decorator_list, names = [], Anything(super=MagicMock(), users_line=line)
    function.args.args += function.args.kwonlyargs
    function.args.kwonlyargs, function.args.kw_defaults, function.args.defaults = [], [], []
    names["__builtins__"] = {"__import__": MagicMock()}
    exec(f"from __future__ import annotations\n{ast.unparse(function)}", names | {}, made := {})
    runnable = type(run_alone)(made[name].__code__, names)
    names["RotaryEmbedding"].forward_cpu = runnable
    with suppress(StopIteration):
        runnable(*(arguments.get(each.arg, MagicMock()) for each in function.args.args))
    return line.called


def tensor(dimensions):
    made = MagicMock(dim=lambda: dimensions)
    made.flatten.return_value.clone = lambda: tensor(2)
    return made


@pytest.mark.parametrize(("step", "edit"), list(named_edits()))
def test_a_line_in_a_function_that_we_edit_runs_or_is_reported(sources, plan_for, step, edit):
    version = "0.32.0" if step == "slot-mapping-without-triton" else NEWEST
    source, name = sources(version), edit.function.rpartition(".")[2]
    path = syntax._modules(edit, source)[0]
    with changed(path, in_python(name)):
        if step not in source_changes.find(plan_for(version), source).misfits:
            assert "return" not in edit.first or step == "rotary-heads"
            tree.apply(edits.NamedPatch(step, (edit,)), source)
            assert run_alone(path, name, {"query": tensor(3), "key": tensor(3)})


def test_a_fork_with_all_of_these_changes_gets_its_own_code(sources, plan_for, tmp_path):
    fork, plan = shutil.copytree(sources(), tmp_path / "fork"), plan_for()
    for file, change in (cases[0] for cases in REPORTED.values()):
        (fork / file).write_text(change((fork / file).read_text()))
    own = {f: (fork / f).read_text() for f in (LAYERS, f"{LINEAR}/int8/cpu.py", PLATFORM)}
    tree.change(fork, tree.series((), plan.steering.patches), source_changes.CpuChanges(plan), None)
    fitted = source_changes.fitted(plan, fork)
    assert fitted.tuning.applied == ("fma", "rounding", "quantized", "quantize", "waiting")
    assert fitted.left_out.keys() == REPORTED.keys() - tuning.table().keys() - {"optional-onednn"}
    for file, text in own.items():
        for word in ("take_over", "process_weights_for_onednn(", "AMX_MLA"):
            assert (fork / file).read_text().count(word) == text.count(word)
    added = {path.name for path in fork.glob("vllm/_cpu_*.py")} - {"_cpu_ops.py"}
    ours = [*recipe.FOLDER.glob("python/*.py"), *tuning.FOLDER.glob("quantize*/*.py")]
    assert added == {path.name for path in ours}


def test_a_forks_own_refusal_stays(sources, tmp_path):
    own = "        if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON and mine:\n"
    own += "            raise OSError\n"
    with changed(sources() / PLATFORM, after(r"import HAS_TRITON\n", own)):
        tree.apply(tree.series((), ["0.34/x86-without-triton"])[0], sources())
        assert own in (text := (sources() / PLATFORM).read_text())
        assert text.count("X86 and not HAS_TRITON") == 1


def test_the_backtest_does_not_know_its_own_release(sources, plan_for):
    release = plan_for("0.36.0").release.model_copy(update={"is_backtested": True})
    known = seen.nearest(release)
    assert known.release == "0.35.0"
    offered = tuning.offered(plan_for().variants, "0.35.0")
    assert seen.changes(sources("0.36.0"), known, offered).keys() == {"attention", "eight-bit"}


def test_all_that_only_the_replaced_code_calls_is_in_its_fingerprint(sources):
    """A later release may move such a function to a file in which we do not follow calls."""
    paths = [*sources().glob("vllm/**/*.py"), *sources().glob("csrc/cpu/**/*.*")]
    texts = {str(path.relative_to(sources())): path.read_text() for path in paths}
    for step, found in seen.pieces(sources(), ["products", "four-bit"]).items():
        files = {label.partition("::")[0] for label in found}
        functions = [label for label in found if ".py::" in label]
        for label in functions:
            file, _, name = label.partition("::")
            nodes = ast.walk(ast.parse(texts[file]))
            body = [n for n in nodes if getattr(n, "name", "") == name.rpartition(".")[2]]
            for called in set(re.findall(r"(\w+)\(", "".join(map(ast.unparse, body)))):
                users = {Path(each) for each, text in texts.items() if called in text}
                others = [each for each in map(str, users) if each not in files]
                defines = [each for each in others if f"def {called}(" in texts[each]]
                assert not (defines and defines == others), (step, called)


def test_a_forks_module_is_not_replaced_by_ours_of_the_same_name(sources, tmp_path):
    fork = shutil.copytree(sources() / "vllm/model_executor", tmp_path / "vllm/model_executor")
    (own := fork.with_name("_cpu_products.py")).write_text("mine = 1")
    reason = "the source has its own vllm/_cpu_products.py"
    assert tuning.attach(["products"], tmp_path) == {"products": reason}
    assert (own.read_text(), "take_over" in (tmp_path / LAYERS).read_text()) == ("mine = 1", False)


@pytest.mark.parametrize(
    ("target", "variant"),
    [(each, v) for each in cpu.targets().values() for v in each.all_variants],
    ids=lambda each: each.name,
)
def test_vllms_own_lines_import_the_variant_that_the_wheel_chose(
    sources, tmp_path, monkeypatch, target, variant
):
    """On a CPU that can do everything, and whose longest vectors this process may not have."""
    better = {"bf16": True, "sve": True, "sve_max_length": 256}
    torch = MagicMock(**{"cpu.get_capabilities": lambda: better})
    monkeypatch.setitem(sys.modules, "torch", torch)
    rows = source_changes.variants_json(target, [variant.model_copy(update={"cpu_flags": ()})])
    files = {"_cpu_variant.json": rows, f"{variant.module}.abi3.so": ""}
    tiny_vllm.write(tmp_path, files | {PLATFORM: (sources() / PLATFORM).read_text()})
    ours = runpy.run_path(shutil.copy(recipe.FOLDER / "python/_cpu_variant.py", tmp_path))
    probes.redirect(tmp_path, recipe.load().probes)
    nodes = ast.walk(ast.parse((tmp_path / PLATFORM).read_text()))
    function = next(each for each in nodes if getattr(each, "name", "") == "import_kernels")
    arch, imported = "X86" if target.name == "cpu-x86" else "ARM", MagicMock()
    names = {
        "__builtins__": {"__import__": imported, "classmethod": lambda each: each},
        "_cpu_variant": SimpleNamespace(**ours),
        "torch": torch,
        "find_spec": MagicMock(),
        "Platform": SimpleNamespace(get_cpu_architecture=lambda: arch),
        "CpuArchEnum": SimpleNamespace(X86="X86", ARM="ARM"),
    }
    exec(f"{ast.unparse(function)}\nimport_kernels(None)", names)
    assert [call.args[0] for call in imported.call_args_list] == [f"vllm.{variant.module}"]
