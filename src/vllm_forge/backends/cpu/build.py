"""The environment, compile and package stages of a CPU wheel."""

from __future__ import annotations

import json
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from vllm_forge import data, process
from vllm_forge.backends.cpu import additions, deps, libraries, ninja, project, recipe, upstream
from vllm_forge.backends.protocol import Built
from vllm_forge.context import Context, Failure
from vllm_forge.envs import runtime, toolchain, uv
from vllm_forge.envs.python import Python, for_arch
from vllm_forge.errors import BuildError
from vllm_forge.matrix import catalog
from vllm_forge.matrix.plan import Plan
from vllm_forge.sources.tree import Source
from vllm_forge.store.digest import file_sha256, tree_sha256
from vllm_forge.store.sync import sync
from vllm_forge.wheels import repair
from vllm_forge.wheels.manifest import File, VariantBuilt
from vllm_forge.wheels.wheel import VARIANTS_FILE

_BUILD_WHEEL = "import sys, scikit_build_core.build as backend; backend.build_wheel(sys.argv[1])"
_TCMALLOC = "vllm/libs/libtcmalloc_minimal.so.4"


class CpuBuild:
    def __init__(self, ctx: Context, plan: Plan, source: Source, python: Python, jobs: int) -> None:
        self._ctx, self._plan, self._source = ctx, plan, source
        tools_file = catalog.build_tools_lock()
        tools_lock = tools_file.read_text(encoding="utf-8")
        self.toolchain = toolchain.prepare(ctx, plan.target)
        self._tools = uv.locked_venv(ctx, python, tools_lock, "cmake, ninja and the build backend")
        self._env = process.environment(path=[self._tools.bin]) | {
            "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs),
            "SOURCE_DATE_EPOCH": repair.EPOCH,
        }
        self._deps: dict[str, Path] = {}
        self._python_headers = None
        if ctx.host.arch != plan.target.arch:
            prefix = for_arch(ctx, python, plan.target.arch)
            self._python_headers = prefix / f"include/python{python.minor}"

        described = upstream.describe(ctx, source, plan.release.version, self._tools)
        self._table = project.project_table(described.distribution, plan.version)
        self.lock = runtime.lock(
            ctx, self._table["dependencies"], python, plan.target, plan.release
        )
        self.torch = runtime.torch_for_build(ctx, python, plan.target, self.lock)

        libraries_built = (f"vllm/{module}.abi3.so" for module in project.modules(plan))
        tcmalloc = [] if "tcmalloc" in plan.target.lacks else [_TCMALLOC]
        self.expected_files = described.files.union(libraries_built, tcmalloc, [VARIANTS_FILE])
        toolchain_file = data.LOCKS / f"{plan.target.toolchains[ctx.host.arch]}.toml"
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

    def compile_dep(self, name: str, source: Source) -> None:
        self._deps[name] = deps.build(
            self._ctx, name, source, self.toolchain, self._env, self._deps
        )

    def compile(self) -> Built:
        plan, store = self._plan, self._ctx.store
        # Builds of other patches or labels share this folder, and so its object files.
        place = [plan.release.version, self.toolchain.prefix, self._tools, self.torch.root]
        if plan.target.one_variant_a_wheel:
            place.append(plan.variants[0].name)
        folder = store.place("builds", place)
        places = project.Places(
            self.toolchain, self.torch.root, self._tools.python, self._python_headers, self._deps
        )
        settings = project.pyproject(plan, self._table, folder, places)
        held = additions.variants_json(plan.target, plan.variants)

        def make(out: Path) -> None:
            with store.locked(folder):
                sync(self._source.tree, folder / project.SOURCE)
                sync(recipe.FOLDER, folder / project.RECIPE)
                (folder / project.SOURCE / VARIANTS_FILE).write_text(held, encoding="utf-8")
                for name in self._table.get("license-files", ()):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self._source.tree / name, folder / name)
                (folder / "pyproject.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
                self._run_backend(folder, out)
                shutil.copy(folder / project.BUILD / "compile_commands.json", out)

        out = store.entry(
            "compiled", [self._source.key, self.inputs["recipe"].sha256, settings, held], make
        )
        commands = json.loads((out / "compile_commands.json").read_bytes())
        variants = tuple(
            VariantBuilt(
                name=variant.name,
                cpu_flags=variant.cpu_flags,
                dtypes=variant.dtypes,
                compiled_with=_instruction_options(commands, variant.module),
            )
            for variant in plan.variants
        )
        return Built(next(out.glob("*.whl")), variants)

    def _run_backend(self, folder: Path, out: Path) -> None:
        env = self._env | {
            "PYTHONPATH": str(folder / project.RECIPE / "torch_stub"),
            "_PYTHON_HOST_PLATFORM": f"linux-{self._plan.target.arch}",
        }
        advice = f"Delete {folder} and run again. If that fails too, report it with the log."
        if self._plan.edited:
            advice = "Correct your patch and run again; finished files are kept."
        failure = Failure(BuildError, "vLLM did not compile.", advice)
        ninja.run(self._ctx, [self._tools.python, "-c", _BUILD_WHEEL, out], failure, env, folder)

    def package(self, compiled: Built) -> Built:
        bundled = libraries.portable(self._ctx, self.toolchain)
        tag = self._plan.target.platform_tag

        def make(out: Path) -> None:
            repair.repair(self._ctx, compiled.wheel, tag, bundled, out)

        out = self._ctx.store.entry("packaged", [compiled.wheel, bundled, tag], make)
        return Built(next(out.glob("*.whl")), compiled.variants)


def _instruction_options(commands: list[dict[str, str]], module: str) -> tuple[str, ...]:
    command = next(item["command"] for item in commands if f"/{module}.dir/" in item["output"])
    return tuple(
        w for w in shlex.split(command) if w.startswith(("-m", "-DCPU_CAPABILITY", "-DARM_"))
    )
