"""Compile the mirror's kernels, each file alone, and hand the libraries to the mirror."""

from __future__ import annotations

import json
import re
from pathlib import Path

from vllm_forge import process
from vllm_forge.backends import common
from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.compile import cmake, ninja, project, steps
from vllm_forge.backends.cpu.compile.failures import OutputReader
from vllm_forge.backends.cpu.compile.source_changes import Findings
from vllm_forge.backends.cpu.develop import clangd, loaded, mirror, objects
from vllm_forge.backends.cpu.develop.environment import LIBRARIES
from vllm_forge.backends.cpu.develop.state import State
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.context import Context, Failure
from vllm_forge.envs import conda, toolchain, uv
from vllm_forge.errors import BuildError
from vllm_forge.installing.installation import OURS
from vllm_forge.matrix import catalog
from vllm_forge.store import files
from vllm_forge.store.digest import file_sha256, tree_files, value_sha256
from vllm_forge.store.sync import sync

_COMPILED = re.compile(
    r"^\[\d+/\d+\] Building \w+ object .*?\.dir/(?:steps/\w+/)?(.+?\.c(?:pp|c|xx)?)\."
)
_TCMALLOC = "libtcmalloc_minimal.so.4"


class Kernels:
    def __init__(self, ctx: Context, home: Path, known: State, plan: CpuPlan) -> None:
        self._ctx, self._home, self._checkout, self._plan = ctx, home, known.checkout, plan
        self._known = known
        prefix, self._type = ctx.settings.prefix, ctx.settings.build_type
        self._build, self._mirror = home / f"build-{self._type}", home / project.SOURCE
        gcc = toolchain.at(ctx, plan.platform, prefix / OURS / "toolchain")
        torch, tools = uv.Venv(prefix).site_packages / "torch", uv.Venv(known.tools)
        self._places = project.Places(
            self._mirror,
            gcc,
            torch,
            tools,
            known.python_headers,
            known.deps,
            known.extensions,
            known.defines,
        )

    def _defines(self) -> dict[str, str]:
        flags = recipe.load().build_types[self._type]
        # The last renaming of a path counts, so a debugger finds the checkout's files.
        options = [*flags, f"-ffile-prefix-map={self._mirror}/={self._checkout}/"]
        # DT_RPATH, unlike DT_RUNPATH, also serves the libraries that these libraries need.
        linking = ["LINKER:--disable-new-dtags", f"LINKER:-rpath={self._home / LIBRARIES}"]
        proven = Findings.read(self._mirror).steps
        unbatched = proven.model_copy(update={"files": ((steps.ATTENTION,),)})
        return project.cmake_defines(self._plan, self._home, self._places, unbatched) | {
            "CMAKE_BUILD_TYPE": "Release",
            "FORGE_COMPILE_OPTIONS": ";".join(options),
            "FORGE_LINK_OPTIONS": ";".join(linking),
        }

    def _run(self, modules: list[str]) -> list[str]:
        compiled: list[str] = []
        ctx, places, reader = self._ctx, self._places, OutputReader(self._plan)
        env = process.environment(path=[places.tools.bin]) | cmake.variables(self._plan)
        failure = Failure(BuildError, "The kernels did not compile.", "Correct that and run again.")

        def listen(line: str) -> None:
            reader(line)
            compiled.extend(n for n in _COMPILED.findall(line) if (self._mirror / n).is_file())

        defines, last = self._defines(), self._build / objects.CONFIGURED
        wanted = json.dumps(defines)
        with reader.explaining():
            if not last.exists() or last.read_text(encoding="utf-8") != wanted:
                last.unlink(missing_ok=True)
                if said := mirror.clear_generated(self._home):
                    ctx.reporter.note(said)
                (self._build / "CMakeCache.txt").unlink(missing_ok=True)
                options = [f"-D{name}={value}" for name, value in defines.items()]
                folders = (f"-S{self._mirror}", f"-B{self._build}")
                options += ["--trace-expand", f"--trace-redirect={self._build / objects.TRACE}"]
                ctx.run(["cmake", "-GNinja", *folders, *options], failure, env=env, on_line=reader)
                # A generator may read files that its rule does not name.
                clean = ["ninja", "-t", "clean", "-r", "CUSTOM_COMMAND"]
                ctx.run(clean, failure, env=env, cwd=self._build)
                files.write(last, wanted)
            jobs = common.jobs(ctx, recipe.load().job_memory_mib)
            argv: process.Argv = ["cmake", "--build", self._build, "--target", *modules]
            builder = ninja.Builder(places.toolchain, env, jobs, None)
            builder.run(ctx, argv, failure, env, self._home, listen)
        return sorted(set(compiled))

    def _install(self) -> dict[str, Path]:
        """What CMake adds to the packages, by its names there."""
        files.remove(folder := self._build / "installed")
        failure = Failure(BuildError, "CMake could not install the kernels.", "See the log.")
        env = process.environment(path=[self._places.tools.bin])
        others = (name for each in self._known.extensions for name in each.components)
        for name in (*project.targets(self._plan, ()), *others):
            argv: process.Argv = ["cmake", "--install", self._build, "--prefix", folder]
            self._ctx.run([*argv, "--component", name], failure, env=env)
        return {
            name: folder / name
            for name in tree_files(folder)
            if re.split("[/.]", name)[0] in self._known.packages
        }

    def compile(self) -> list[str]:
        """Returns the files that were compiled. If it fails, the earlier libraries stay."""
        home, known, modules = (
            self._home,
            self._known,
            project.targets(self._plan, self._known.extensions),
        )
        key = value_sha256([known.key, self._defines(), modules])
        last = loaded.read(home)
        is_same = last and last.key == key and (self._build / ninja.COMMANDS).exists()
        if last and is_same and not last.changed(home):
            return []
        sync(recipe.FOLDER, home / project.RECIPE)
        places = self._places
        # Their headers come with the dates of their packages, which tell ninja nothing.
        against = [places.toolchain.versions, file_sha256(places.torch / "version.py")]
        folder = objects.Objects(home, self._build, known, value_sha256(against))
        folder.remove_outdated()
        try:
            with mirror.generating(home):
                compiled = self._run(modules)
        except BuildError as error:
            message = error.message.replace(str(self._mirror), str(self._checkout))
            raise BuildError(message, error.advice) from error
        built = self._install()
        # vLLM preloads it, and AddressSanitizer needs its own allocator.
        if "tcmalloc" not in self._plan.target.lacks and self._type != "asan":
            built[f"vllm/libs/{_TCMALLOC}"] = places.toolchain.libraries / "lib" / _TCMALLOC
        reads, hashes = folder.sources()
        loaded.Loaded(
            key=key,
            environment=known.key,
            tuning=self._plan.tuning.applied,
            reads=reads,
            hashes=hashes,
            libraries=tuple(built),
        ).publish(home, built)
        return compiled

    def write_commands(self) -> Path:
        given = self._build / ninja.COMMANDS
        commands = clangd.adapt(given, self._mirror, self._checkout, self._places.toolchain)
        path, text = self._home / ninja.COMMANDS, json.dumps(commands, indent=1)
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            files.write(path, text)
        return path

    def variables(self) -> dict[str, str]:
        """What a process needs in order to load these kernels."""
        if self._type != "asan":
            return {}
        lock = catalog.conda_lock(f"sanitizer-{self._plan.platform.arch}")
        folder = conda.prefix(self._ctx, lock, "sanitizer", outside=self._home / "sanitizer")
        # It wraps `throw`, so it has to find libstdc++ at its start, and Python does not load that.
        preloaded = (
            folder / "lib/libasan.so",
            self._places.toolchain.prefix / "lib/libstdc++.so.6",
        )
        return {
            "LD_PRELOAD": ":".join(map(str, preloaded)),
            "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free all of its memory
        }
