"""Compile the mirror's kernels, each file alone, and link the libraries into the mirror."""

from __future__ import annotations

import json
import re
from pathlib import Path

from vllm_forge import process
from vllm_forge.backends import common
from vllm_forge.backends.cpu import compile, ninja, project, recipe, steps
from vllm_forge.backends.cpu.develop import clangd
from vllm_forge.backends.cpu.develop.environment import LIBRARIES
from vllm_forge.backends.cpu.develop.state import State
from vllm_forge.backends.cpu.failures import Heed, StepsDoNotCompile, TuningDoesNotCompile
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.context import Context, Failure
from vllm_forge.envs import conda, toolchain, uv
from vllm_forge.errors import BuildError
from vllm_forge.matrix import catalog
from vllm_forge.serving.installation import OURS
from vllm_forge.store import files
from vllm_forge.store.digest import file_sha256
from vllm_forge.store.sync import sync

_CONFIGURED = "configured.json"
_COMPILED = re.compile(r"^\[\d+/\d+\] Building \w+ object .*?/(csrc/.+?\.cpp)")
_TCMALLOC = "libtcmalloc_minimal.so.4"


def _link(link: Path, target: Path | None) -> None:
    if not (link.is_symlink() and link.readlink() == target):
        link.unlink(missing_ok=True)
        if target:
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(target)


class Kernels:
    def __init__(self, ctx: Context, home: Path, known: State, plan: CpuPlan) -> None:
        self._ctx, self._home, self._checkout, self._plan = ctx, home, known.checkout, plan
        prefix, self._type = ctx.settings.prefix, ctx.settings.build_type
        self._build, self._mirror = home / f"build-{self._type}", home / project.SOURCE
        gcc = toolchain.at(ctx, plan.platform, prefix / OURS / "toolchain")
        torch, tools = uv.Venv(prefix).site_packages / "torch", uv.Venv(known.tools)
        self._places = project.Places(
            self._mirror, gcc, torch, tools, known.python_headers, known.deps
        )

    def _defines(self, splits_attention: bool) -> dict[str, str]:
        flags = recipe.load().build_types[self._type]
        # The last renaming of a path counts, so a debugger finds the checkout's files.
        options = [*flags, f"-ffile-prefix-map={self._mirror}/={self._checkout}/"]
        # DT_RPATH, unlike DT_RUNPATH, also serves the libraries that these libraries need.
        linking = ["LINKER:--disable-new-dtags", f"LINKER:-rpath={self._home / LIBRARIES}"]
        unbatched = steps.Steps(
            ((steps.ATTENTION,),), splits_attention, steps.amx_needs_bfloat16(self._mirror)
        )
        return project.cmake_defines(self._plan, self._home, self._places, unbatched) | {
            "CMAKE_BUILD_TYPE": "Release",
            "FORGE_COMPILE_OPTIONS": ";".join(options),
            "FORGE_LINK_OPTIONS": ";".join(linking),
        }

    def _run(self, modules: list[str], splits_attention: bool, compiled: list[str]) -> None:
        ctx, places, heed = self._ctx, self._places, Heed(self._plan)
        env = process.environment(path=[places.tools.bin]) | compile.variables(self._plan)
        failure = Failure(BuildError, "The kernels did not compile.", "Correct that and run again.")

        def listen(line: str) -> None:
            heed(line)
            compiled.extend(_COMPILED.findall(line))

        # ninja sees to changes in CMake's own files, but not in the scripts that those run.
        defines, last = self._defines(splits_attention), self._build / _CONFIGURED
        scripts = [file_sha256(path) for path in sorted(self._mirror.glob("csrc/cpu/*.py"))]
        wanted = json.dumps([defines, scripts])
        with heed.explaining():
            if not last.exists() or last.read_text(encoding="utf-8") != wanted:
                last.unlink(missing_ok=True)
                (self._build / "CMakeCache.txt").unlink(missing_ok=True)
                options = [f"-D{name}={value}" for name, value in defines.items()]
                folders = (f"-S{self._mirror}", f"-B{self._build}")
                ctx.run(["cmake", "-GNinja", *folders, *options], failure, env=env, on_line=heed)
                files.write(last, wanted)
            jobs = common.jobs(ctx, recipe.load().job_memory_mib)
            argv: process.Argv = ["cmake", "--build", self._build, "--target", *modules]
            builder = ninja.Builder(places.toolchain, env, jobs, None)
            builder.run(ctx, argv, failure, env, self._home, listen)

    def _run_whole_if_need_be(self, modules: list[str]) -> list[str]:
        compiled: list[str] = []
        try:
            self._run(modules, steps.splits_attention(self._mirror), compiled)
        except StepsDoNotCompile:
            self._ctx.reporter.warn(steps.COMPILED_WHOLE.format(steps.ATTENTION))
            self._ctx.log.mark_recovered()
            self._run(modules, False, compiled)
        return sorted(set(compiled))

    def compile(self) -> list[str]:
        """Returns the files that were compiled."""
        places, modules = self._places, project.targets(self._plan, self._places.extensions)
        lists = (self._mirror / "CMakeLists.txt").read_text(encoding="utf-8", errors="replace")
        modules += [name for name in ("spinloop", "fs_io_C") if name in lists]
        sync(recipe.FOLDER, self._home / project.RECIPE)
        try:
            compiled = self._run_whole_if_need_be(modules)
        except TuningDoesNotCompile as error:
            raise BuildError(
                f"The tuning `{next(iter(error.left_out))}` does not compile with this source.",
                "Add --tuning off.",
            ) from error
        except BuildError as error:
            message = error.message.replace(str(self._mirror), str(self._checkout))
            raise BuildError(message, error.advice) from error
        built = {f"{module}.abi3.so" for module in modules}
        for name in built.union(path.name for path in self._mirror.glob("vllm/*.abi3.so")):
            _link(self._mirror / "vllm" / name, self._build / name if name in built else None)
        # vLLM preloads it, and AddressSanitizer needs its own allocator.
        has_tcmalloc = "tcmalloc" not in self._plan.target.lacks and self._type != "asan"
        tcmalloc = places.toolchain.libraries / "lib" / _TCMALLOC
        _link(self._mirror / "vllm/libs" / _TCMALLOC, tcmalloc if has_tcmalloc else None)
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
