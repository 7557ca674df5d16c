"""Import vLLM and see which kernel library it takes. Upstream only warns when none loads."""

import importlib
from pathlib import Path

from forge_report import Mismatch, arguments, check, mapped_files


def selection(wanted: str | None, modules: list[str]) -> str | None:
    try:
        importlib.import_module("vllm._custom_ops")
    except ImportError as refusal:
        if wanted is None and "CPU lacks" in str(refusal):
            return f"it refuses this CPU: {refusal}"
        raise
    if wanted is None:
        raise Mismatch("vLLM does not refuse a CPU that can run none of its kernels")
    names = {Path(path).name.partition(".")[0] for path in mapped_files() if "/vllm/" in path}
    if (loaded := sorted(names.intersection(modules))) != [wanted]:
        raise Mismatch(f"vLLM loaded {' and '.join(loaded) or 'no kernel library'}, not {wanted}")
    return None


if __name__ == "__main__":
    check("selection", lambda: selection(**arguments()))
