"""The environment, compile and package stages of a CPU wheel."""

from __future__ import annotations

import json
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from vllm_forge import data, process
from vllm_forge.backends.cpu import libraries, project, recipe, upstream
from vllm_forge.backends.protocol import Built
from vllm_forge.context import Context, Failure
from vllm_forge.envs import runtime, toolchain, uv
from vllm_forge.envs.python import Python
from vllm_forge.errors import BuildError
from vllm_forge.matrix import catalog
from vllm_forge.matrix.plan import Plan
from vllm_forge.sources.tree import Source
from vllm_forge.store.digest import file_sha256, tree_sha256
from vllm_forge.store.sync import sync
from vllm_forge.wheels import repair
from vllm_forge.wheels.manifest import File, VariantBuilt

_BUILD_WHEEL = "import sys, scikit_build_core.build as backend; backend.build_wheel(sys.argv[1])"
_NINJA_STEP = re.compile(r"\[(\d+)/(\d+)\] ")
_TCMALLOC = "vllm/libs/libtcmalloc_minimal.so.4"


class CpuBuild:
    def __init__(self, ctx: Context, plan: Plan, source: Source, python: Python, jobs: int) -> None:
        self._ctx, self._plan, self._source, self._jobs = ctx, plan, source, jobs
        tools_file = catalog.build_tools_lock()
        tools_lock = tools_file.read_text(encoding="utf-8")
        self.toolchain = toolchain.prepare(ctx, plan.target)
        self._tools = uv.locked_venv(ctx, python, tools_lock, "cmake, ninja and the build backend")

        described = upstream.describe(ctx, source, plan.release.version, self._tools)
        self._table = project.project_table(described.distribution, plan.version)
        self.lock = runtime.lock(
            ctx, self._table["dependencies"], python, plan.target, plan.release.version
        )
        self.torch = runtime.torch_for_build(ctx, python, self.lock)

        libraries_built = (f"vllm/{module}.abi3.so" for module in project.modules(plan))
        self.expected_files = described.files.union(libraries_built, [_TCMALLOC])
        toolchain_file = data.LOCKS / f"{plan.target.toolchain}.toml"
        self.inputs: Mapping[str, File] = {
            "recipe": File(file=recipe.FOLDER.name, sha256=tree_sha256(recipe.FOLDER)),
            "toolchain": File(file=toolchain_file.name, sha256=file_sha256(toolchain_file)),
            "build_tools": File(file=tools_file.name, sha256=file_sha256(tools_file)),
        }
        self.tool_versions: Mapping[str, str] = {
            "python": python.version,
            **{name: pin.version for name, pin in uv.pins(tools_lock).items()},
            **self.toolchain.versions,
        }

    def compile(self) -> Built:
        plan, store = self._plan, self._ctx.store
        # Builds of other variants, patches or labels share this folder, and so its object files.
        place = [plan.release.version, self.toolchain.prefix, self._tools, self.torch.root]
        folder = store.place("builds", place)
        settings = project.pyproject(
            plan, self._table, folder, self.toolchain, self.torch.root, self._tools.python
        )

        def make(out: Path) -> None:
            with store.locked(folder):
                sync(self._source.tree, folder / project.SOURCE)
                sync(recipe.FOLDER, folder / project.RECIPE)
                for name in self._table.get("license-files", ()):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self._source.tree / name, folder / name)
                (folder / "pyproject.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
                self._run_backend(folder, out)
                shutil.copy(folder / project.BUILD / "compile_commands.json", out)

        out = store.entry(
            "compiled", [self._source.key, self.inputs["recipe"].sha256, settings], make
        )
        commands = json.loads((out / "compile_commands.json").read_bytes())
        variants = tuple(
            VariantBuilt(
                name=variant.name,
                cpu_flags=variant.cpu_flags,
                compiled_with=_instruction_options(commands, variant.module),
            )
            for variant in plan.variants
        )
        return Built(next(out.glob("*.whl")), variants)

    def _run_backend(self, folder: Path, out: Path) -> None:
        env = process.environment(path=[self._tools.bin]) | {
            "CMAKE_BUILD_PARALLEL_LEVEL": str(self._jobs),
            "PYTHONPATH": str(folder / project.RECIPE / "torch_stub"),
            "SOURCE_DATE_EPOCH": repair.EPOCH,
        }
        advice = f"Delete {folder} and run again. If that fails too, report it with the log."
        if self._plan.edited:
            advice = "Correct your patch and run again; finished files are kept."
        failure = Failure(BuildError, "vLLM did not compile.", advice)
        with self._ctx.reporter.bar("compiling", "steps") as advance:

            def count(line: str) -> None:
                if step := _NINJA_STEP.match(line):
                    advance(int(step[1]), int(step[2]))

            argv = [str(self._tools.python), "-c", _BUILD_WHEEL, str(out)]
            self._ctx.run(argv, failure, env=env, cwd=folder, on_line=count)

    def package(self, compiled: Built) -> Built:
        bundled = libraries.portable(self._ctx, self.toolchain)
        tag = self._plan.target.platform_tag

        def make(out: Path) -> None:
            repair.repair(self._ctx, compiled.wheel, tag, bundled, out)

        out = self._ctx.store.entry("packaged", [compiled.wheel, bundled, tag], make)
        return Built(next(out.glob("*.whl")), compiled.variants)


def _instruction_options(commands: list[dict[str, str]], module: str) -> tuple[str, ...]:
    command = next(item["command"] for item in commands if f"/{module}.dir/" in item["output"])
    return tuple(w for w in shlex.split(command) if w.startswith(("-m", "-DCPU_CAPABILITY")))
