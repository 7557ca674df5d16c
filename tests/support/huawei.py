"""A loopback imitation of Huawei's package index, and of the variant index below it."""

import re
from pathlib import Path

from support.wheels import make_wheel, repack

# The real one's requirements, which clash with vLLM's OpenCV and bring triton back.
TRITON_NEEDS = ["attrs==24.2.0", "decorator==5.1.1", "numpy==1.26.4", "triton==3.5.0"]
VENDOR = "vllm_ascend/_cann_ops_custom/vendors/custom_transformer"


def index(server):
    """With stand-ins for the packages that the main index lacks. Returns its address."""
    folder = server.root / "made"
    triton = make_wheel(folder, "triton_ascend", "3.2.2", {}, requires=TRITON_NEEDS)
    server.offer("ascend", "triton-ascend", triton)
    attention = make_wheel(folder, "flash_linear_attention_npu_a2", "26.9.1", {})
    server.offer("ascend", "flash-linear-attention-npu-a2", attention)
    return f"{server.url}/ascend"


def kernel(folder, operator):
    return f"{VENDOR}/op_impl/ai_core/tbe/kernel/{folder}/{operator}/stand-in.o"


def for_chip(published, target, operators):
    """The published 910B wheel, dressed as the one for another chip."""

    def edit(files):
        for name in [name for name in files if "/kernel/ascend910b/" in name]:
            del files[name]
        files.update({kernel(target.kernel_folder, name): b"" for name in operators})
        files["vllm_ascend/_build_info.py"] = f"__device_type__ = '{target.device_type}'\n"

    return repack(published, Path(target.name).absolute(), edit)


def offer_variant(server, wheel, label, *, with_hash=True):
    """Upstream adds the label to the end of the file's name."""
    named = wheel.rename(wheel.with_name(f"{wheel.stem}-{label}.whl"))
    server.offer("ascend/variant", "vllm-ascend", named)
    if not with_hash:
        page = server.root / "ascend/variant/vllm-ascend/index.html"
        page.write_text(re.sub(r"#sha256=\w+", "", page.read_text()))
