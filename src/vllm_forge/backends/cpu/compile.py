"""Compile vLLM's CPU kernels into a wheel of them alone, in a build folder that is kept."""

from __future__ import annotations

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

import tomli_w

from vllm_forge import data
from vllm_forge.backends import common, upstream
from vllm_forge.backends.cpu import ninja, project, recipe, reuse, tuning
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.context import Context, Failure
from vllm_forge.errors import BuildError, step_failed
from vllm_forge.sources.tree import Source
from vllm_forge.wheels.manifest import VariantBuilt

_COMMANDS = "compile_commands.json"
_REWRITTEN = ("CMakeFiles/*.dir/*", "python/*")
"""CMake writes these on every run, if their text has changed. Kept, they keep their dates."""
_FAILED_STEP = re.compile(r"^vllm-forge step ([\w-]+) failed: (.*)")
"""As recipes/cpu/cmake prints it."""


class TuningDoesNotCompile(Exception):
    """The compiler's errors are in the files of these additions."""

    def __init__(self, names: list[str]) -> None:
        self.left_out = dict.fromkeys(names, "it does not compile with this source")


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
    settings = project.pyproject(plan, table, folder, places, configure_only)
    variables = {
        "PYTHONPATH": str(data.RECIPES / "torch_stub"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "_PYTHON_HOST_PLATFORM": f"linux-{plan.platform.arch}",
        "GIT_ALLOW_PROTOCOL": "none",  # or a configure that escaped our steps would clone
    }
    advice = f"Delete {folder} and run again. If that fails too, report it with the log."
    if plan.own_source:
        advice = "Correct your source or patch and run again; finished files are kept."
    failure = Failure(BuildError, "vLLM did not compile.", advice)

    failed_steps: list[tuple[str, str]] = []

    blamed: list[str] = []

    def heed_steps(line: str) -> None:
        failed_steps.extend(_FAILED_STEP.findall(line))
        blamed.extend(name for name in tuning.blamed(line) if name in plan.tuning.applied)

    def make(out: Path) -> None:
        trees = {project.SOURCE: source.path, project.RECIPE: recipe.FOLDER}
        with reuse.build_folder(ctx, folder, trees, _REWRITTEN), builder.environment(ctx) as env:
            upstream.copy_licences(table, source, folder)
            (folder / "pyproject.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
            argv = common.build_wheel(places.tools, out)
            try:
                builder.run(ctx, argv, failure, env | variables, folder, heed_steps)
            except BuildError as error:
                if failed_steps:
                    raise step_failed(*failed_steps[0], own_source=plan.own_source) from error
                if blamed:
                    raise TuningDoesNotCompile(blamed) from error
                raise
            shutil.copy(folder / reuse.BUILD / _COMMANDS, out)

    inputs = [source.key, settings]
    return next(ctx.store.entry("compiled", inputs, make).glob("*.whl"))


def variants(plan: CpuPlan, compiled: Path) -> tuple[VariantBuilt, ...]:
    """What went into a wheel that `wheel` returned."""
    commands = json.loads(compiled.with_name(_COMMANDS).read_bytes())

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
