"""Compile vLLM's CPU kernels into a wheel of them alone, in a build folder that is kept."""

from __future__ import annotations

import json
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from vllm_forge import data
from vllm_forge.backends import common, upstream
from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.compile import ninja, operator_headers, project, reuse, tuning
from vllm_forge.backends.cpu.compile.failures import (
    OperatorIsLeftOut,
    OutputReader,
    TuningDoesNotCompile,
)
from vllm_forge.backends.cpu.compile.source_changes import Findings
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.context import Context, Failure
from vllm_forge.errors import BuildError
from vllm_forge.sources.tree import Source
from vllm_forge.wheels.manifest import VariantBuilt

_REWRITTEN = ("CMakeFiles/*.dir/*", "python/*", "steps/*")
"""CMake writes these on every run, if their text has changed. Kept, they keep their dates."""
Made = TypeVar("Made")


def with_fallback(
    ctx: Context, plan: CpuPlan, attempt: Callable[[CpuPlan], Made]
) -> tuple[CpuPlan, Made]:
    """Compile, and go on without any tuning that does not compile. Returns the plan that held."""
    try:
        return plan, attempt(plan)
    except TuningDoesNotCompile as error:
        tuning.announce(ctx, error.left_out, plan.needs_all_tuning)
        ctx.log.mark_recovered()
        return with_fallback(ctx, plan.without(error.left_out), attempt)


def variables(plan: CpuPlan) -> dict[str, str]:
    return {
        "PYTHONPATH": str(data.RECIPES / "torch_stub"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "_PYTHON_HOST_PLATFORM": f"linux-{plan.platform.arch}",
        "GIT_ALLOW_PROTOCOL": "none",  # or a configure that escaped our steps would clone
    }


def _operator_lists(ctx: Context, source: Source, torch: Path, whole: bool) -> Path:
    def make(out: Path) -> None:
        operator_headers.write([source.path, recipe.FOLDER], torch / "include", out, whole)

    return ctx.store.entry("steps", [source.key, torch, whole], make)


def _refuse_native(build: Path) -> None:
    """check_flags.py knows what the kernels must have. Any other code may choose its own flags."""
    for item in json.loads((build / ninja.COMMANDS).read_bytes()):
        found = re.search(r" (-m(?:arch|cpu|tune)=native)\b", item["command"])
        if found and (build / item["output"]).exists():
            raise BuildError(
                f"{Path(item['file']).name} is compiled with {found[1]}, so the wheel would "
                "depend on the CPU of the machine that builds it.",
                "Name the instructions that it needs in your CMake file, such as -mavx2.",
            )


def wheel(
    ctx: Context,
    plan: CpuPlan,
    source: Source,
    table: dict[str, Any],
    places: project.Places,
    builder: ninja.Builder,
    configure_only: bool = False,
) -> Path:
    """With `configure_only`, the wheel holds no kernels."""
    # Builds of other patches or labels share this folder, and so its object files.
    place = [plan.release.version, places.toolchain.prefix, places.tools, places.torch]
    if plan.target.one_variant_a_wheel:
        place.append(plan.variants[0].name)
    folder = ctx.store.place("builds", place)
    advice = f"Delete {folder} and run again. If that fails too, report it with the log."
    if plan.own_source:
        advice = "Correct your source or patch and run again; finished files are kept."
    failure = Failure(BuildError, "vLLM did not compile.", advice)
    steps = Findings.read(source.path).steps
    settings = project.pyproject(plan, table, folder, places, steps, configure_only)

    def attempt(out: Path, all_operators: bool) -> None:
        lists = _operator_lists(ctx, source, places.torch, all_operators)
        trees = {project.SOURCE: source.path, project.RECIPE: recipe.FOLDER}
        trees[project.OPERATORS], reader = (
            lists,
            OutputReader(plan, operator_headers.left_out(lists)),
        )
        with reuse.build_folder(ctx, folder, trees, _REWRITTEN), builder.environment(ctx) as env:
            upstream.copy_licences(table, source, folder)
            (folder / "pyproject.toml").write_text(tomli_w.dumps(settings), "utf-8")
            argv = common.build_wheel(places.tools, out)
            with reader.explaining():
                builder.run(ctx, argv, failure, env | variables(plan), folder, reader)
            _refuse_native(folder / reuse.BUILD)
            shutil.copy(folder / reuse.BUILD / ninja.COMMANDS, out)

    def make(out: Path) -> None:
        try:
            attempt(out, all_operators=False)
        except OperatorIsLeftOut as error:
            ctx.reporter.warn(
                f"the source calls torch's `{error.name}` in a way that we did not see, so it is "
                "compiled again with all operators; include that operator's header from ATen/ops "
                "to avoid this"
            )
            ctx.log.mark_recovered()
            attempt(out, all_operators=True)

    return next(ctx.store.entry("compiled", [source.key, settings], make).glob("*.whl"))


def variants(plan: CpuPlan, compiled: Path) -> tuple[VariantBuilt, ...]:
    """What went into a wheel that `wheel` returned."""
    commands = json.loads(compiled.with_name(ninja.COMMANDS).read_bytes())

    def options(module: str) -> tuple[str, ...]:
        command = next(item["command"] for item in commands if f"/{module}.dir/" in item["output"])
        kinds = ("-m", "-DCPU_CAPABILITY", "-DARM_")
        return tuple(word for word in shlex.split(command) if word.startswith(kinds))

    return tuple(
        VariantBuilt(
            name=variant.name,
            cpu_flags=variant.cpu_flags,
            dtypes=variant.dtypes,
            tuning=variant.tuning,
            compiled_with=options(variant.module),
        )
        for variant in plan.variants
    )
