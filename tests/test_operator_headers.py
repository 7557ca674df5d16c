"""torch's lists of operators, shortened to what the kernels call."""

import re

import pytest
from support import tiny_vllm

from vllm_forge.backends.cpu.compile import operator_headers

OPERATORS = ("gelu", "stack", "var")


def operators_kept(folder, code, name="csrc/cpu/kernel.cpp"):
    torch = {}
    for umbrella, ending, start in (
        ("Functions", "", "inline"),
        ("NativeFunctions", "_native", "TORCH_API"),
    ):
        torch[f"ATen/{umbrella}.h"] = "".join(
            f"#include <ATen/ops/{op}{ending}.h>\n" for op in OPERATORS
        )
        for op in OPERATORS:
            own = f"{op}_cpu" if ending else op
            torch[f"ATen/ops/{op}{ending}.h"] = (
                f"{start} at::Tensor {own}(const at::Tensor & self);\n"
                f"{start} at::Tensor & {own}_out(at::Tensor & out, const at::Tensor & self);\n"
            )
    torch["ATen/Functions.h"] += "inline Tensor one(Tensor self) { return at::var(self); }\n"
    tiny_vllm.write(folder / "torch", torch)
    tiny_vllm.write(folder / "source", {name: code})
    (folder / "out").mkdir()
    operator_headers.write([folder / "source"], folder / "torch", folder / "out")
    text = "".join(path.read_text() for path in (folder / "out").glob("ATen/*.h"))
    return set(re.findall(r"ops/(\w+)", text)) if text else "all"


@pytest.mark.parametrize(
    ("code", "kept"),
    [
        ("int stack; x.gelu(); y->gelu();", set()),
        ("at::gelu(x);", {"gelu"}),
        ("torch::gelu_out (y, x);", {"gelu"}),
        ("using namespace at;\r\nstack({x, y});", {"stack"}),
        ("auto* function = &at::stack;", {"stack"}),
        ("auto* function = &at::native::gelu_cpu;", {"gelu_native"}),
        ("at::_ops::stack::call(x);", {"stack"}),
        ("#include <torch/all.h>\n#include <torch/headeronly/util/Half.h>", set()),
    ],
)
def test_an_operator_stays_if_the_code_or_the_list_itself_calls_it(tmp_path, code, kept):
    assert operators_kept(tmp_path, code) == {"var", *kept}


def test_code_outside_the_kernels_folder_counts(tmp_path):
    assert operators_kept(tmp_path, "at::gelu(x);", "mine/ops.inl") == {"var", "gelu"}


def test_code_inside_the_python_package_does_not_count(tmp_path):
    assert operators_kept(tmp_path, "#include <torch/extension.h>", "vllm/late.cpp") == {"var"}


@pytest.mark.parametrize(
    "line", ["#include <torch/extension.h>", '# include "torch/nn/functional.h"']
)
def test_torchs_front_end_keeps_every_operator(tmp_path, line):
    assert operators_kept(tmp_path, line) == "all"
