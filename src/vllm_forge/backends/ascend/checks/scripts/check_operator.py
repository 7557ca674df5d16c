"""Load the plugin's kernels, and compare a normalisation on the NPU with torch's on the CPU."""

import importlib

import torch
from forge_report import Mismatch, arguments, check

EPSILON = 1e-6


def operator(own: str | None) -> str | None:
    torch_npu = importlib.import_module("torch_npu")
    importlib.import_module("vllm_ascend.platform").NPUPlatform.import_kernels()
    torch.npu.set_device(0)
    utilities = importlib.import_module("vllm_ascend.utils")
    utilities.check_ascend_device_type()
    if not utilities.enable_custom_op():
        importlib.import_module("vllm_ascend.vllm_ascend_C")  # for the reason, which it hides
        raise Mismatch("the plugin does not load its kernels")
    torch.manual_seed(0)
    first, second = torch.randn(2, 16, 256).half()
    weight, bias = torch.randn(2, 256).half()
    wanted = torch.nn.functional.rms_norm((first + second).float(), (256,), weight.float(), EPSILON)
    if own:
        inputs = (tensor.npu() for tensor in (first, second, weight, bias))
        found, wanted = getattr(torch.ops._C_ascend, own)(*inputs, EPSILON)[0], wanted + bias
    else:
        found = torch_npu.npu_rms_norm((first + second).npu(), weight.npu(), EPSILON)[0]
    torch.testing.assert_close(found.cpu().float(), wanted, atol=2e-2, rtol=1e-2)
    return None if own else "the plugin's kernels load; the operator that ran is torch-npu's"


if __name__ == "__main__":
    check("operator", lambda: operator(**arguments()))
