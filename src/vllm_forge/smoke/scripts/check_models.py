"""Run tiny models in vLLM. Each has to agree with transformers, or to fail if the table says so."""

import importlib
import math
import os
import tempfile
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from forge_forks import Send, run_all
from forge_report import arguments, first_line, report

# What every engine imports late. Imported once here, it costs the forks nothing.
_SHARED = (
    "forge_tasks",
    "forge_formats",
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.warmup.kernel_warmup",
)


def _preload(architectures: set[str]) -> None:
    """A fault here is left to the cases, since it may harm only some of them."""
    import transformers
    from vllm import ModelRegistry

    for name in _SHARED:
        with suppress(Exception):
            importlib.import_module(name)
    for name in sorted(architectures):
        with suppress(Exception):
            getattr(transformers, name)
            # Given the class, vLLM does not start another Python to inspect it.
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _disagreement(case: Any, errors: list[float]) -> str | None:
    wrong = [error for error in errors if not error <= case["tolerance"]]
    if len(wrong) <= case["outliers"] * len(errors) and all(map(math.isfinite, wrong)):
        return None
    return (
        f"{len(wrong)} of {len(errors)} answers differ from those of transformers, "
        f"by up to {max(wrong):.3g}; the limit is {case['tolerance']}"
    )


def _outcome(case: Any, folder: Path) -> tuple[str, str | None]:
    import torch
    from forge_checkpoints import make_model, make_processor
    from forge_formats import add_draft, add_lora, quantise
    from forge_tasks import TASKS, Models
    from vllm import LLM

    reference = make_model(case["architecture"], case["config"], folder)
    processor = make_processor(case["task"], reference.config)
    processor.save_pretrained(folder)
    if case["format"]:
        quantise(reference, folder, case["format"])
    if case["format"] == "fp8" and "ONEDNN_MAX_CPU_ISA" in os.environ:
        # If the CPU has AMX, torch gives FP8 products to oneDNN, which we have held back from AMX.
        # The CPUs that this variant is for use torch's own code.
        torch.backends.mkldnn.enabled = False
    if adapter := folder / "adapter" if case["engine"].get("enable_lora") else None:
        add_lora(reference, adapter)
    if (speculation := case["engine"].get("speculative_config", {})).get("model"):
        speculation["model"] = str(add_draft(reference, folder / speculation["model"]))
    llm = None
    try:
        llm = LLM(str(folder), **case["engine"])
        compare = TASKS[case["task"]](Models(llm, reference, processor, adapter))
    except Exception as error:
        traceback.print_exc()
        if case["runs"]:
            return "failed", first_line(error)
        return "passed", f"this wheel does not run it, as its table says: {first_line(error)}"
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
    with torch.no_grad():
        errors = sorted(compare())
    print(f"{case['name']}: median error {errors[len(errors) // 2]:.2g}, worst {errors[-1]:.2g}")
    if wrong := _disagreement(case, errors):
        return "failed", wrong
    if not case["runs"]:
        return "failed", "it gives right answers, although the table says that it does not run"
    return "passed", None


def _run(case: Any, send: Send) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            send(_outcome(case, Path(folder)))
        except Exception as error:
            traceback.print_exc()
            send(("failed", f"the reference could not be computed: {first_line(error)}"))


def main(cases: list[Any], workers: int, seconds: int) -> None:
    _preload({case["architecture"] for case in cases})
    endings = run_all([partial(_run, case) for case in cases], workers, seconds)
    for case, ending in zip(cases, endings, strict=True):
        if ending.fault or not ending.sent:
            report(case["name"], "failed", f"the process {ending.fault or 'gave no answer'}")
        else:
            report(case["name"], *ending.sent[0])


if __name__ == "__main__":
    main(**arguments())
