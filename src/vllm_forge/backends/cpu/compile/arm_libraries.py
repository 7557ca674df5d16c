"""oneDNN and Arm Compute Library, each built into one static library that every variant shares.

vLLM reaches only a part of each. So a trial link says which symbols are missing, the files that
define them are compiled, and this is repeated until none is missing.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_forge import process
from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu.compile import definitions, ninja, reuse
from vllm_forge.backends.protocol import Sources
from vllm_forge.context import Context, Failure
from vllm_forge.envs.toolchain import Toolchain
from vllm_forge.errors import BuildError
from vllm_forge.sources import deps

_HOOK = recipe.FOLDER / "cmake/library.cmake"
_REWRITTEN = ("*.dir/*", "include/*")
_TRIAL_LINK = (
    *("-shared", "-o", "trial.so", "-fopenmp", "-ldl"),
    "-Wl,--no-undefined,--warn-unresolved-symbols,--no-demangle,--trace,--trace",
)
"""The second --trace names each member that is taken from an archive."""
_MISSING = re.compile(r"undefined references? to `(\S+?)'")


def _defines(name: str, toolchain: Toolchain, sources: Sources) -> dict[str, str]:
    defines = toolchain.cmake_defines | recipe.load().deps[name].defines
    if name == "onednn":
        acl = sources["acl"].path
        defines["ACL_INCLUDE_DIR"] = str(acl)
        defines["ACL_EXTRA_INCLUDE_DIR"] = str(acl / "include")
        defines["ACL_LIBRARY"] = defines["ACL_GRAPH_LIBRARY"] = "acl"  # nothing is linked here
    return defines | {
        "BUILD_SHARED_LIBS": "OFF",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_DISABLE_FIND_PACKAGE_Git": "ON",  # it would name a repository around the cache
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "CMAKE_POSITION_INDEPENDENT_CODE": "ON",
        "FORGE_TOOLCHAIN": str(toolchain.prefix),
    }


@dataclass(frozen=True)
class _Folder:
    """A library's build folder. Object files have the names that ninja gives them."""

    ctx: Context
    name: str
    path: Path
    builder: ninja.Builder
    env: dict[str, str]

    @property
    def build(self) -> Path:
        return self.path / reuse.BUILD

    @property
    def _failure(self) -> Failure:
        advice = "Supply a release that builds with --dep, or use --onednn none."
        return Failure(BuildError, f"{self.name} did not compile.", advice)

    def configure(self, defines: Mapping[str, str]) -> dict[str, Path]:
        """The source file of each object file."""
        options = [f"-D{key}={value}" for key, value in defines.items()]
        options += [f"-DCMAKE_PROJECT_INCLUDE={_HOOK}", "-GNinja", "--no-warn-unused-cli"]
        argv = ["cmake", "-Ssource", f"-B{reuse.BUILD}", *options]
        self.ctx.run(argv, self._failure, env=self.env, cwd=self.path)
        commands = json.loads((self.build / ninja.COMMANDS).read_bytes())
        return {
            str((self.build / each["output"]).relative_to(self.build)): Path(each["file"])
            for each in commands
            if each["output"].endswith(".o")
        }

    def compile(self, objects: Collection[str]) -> None:
        argv = ["cmake", "--build", reuse.BUILD, "--target", *sorted(objects)]
        self.builder.run(self.ctx, argv, self._failure, self.env, self.path)

    def archive(self, path: Path, objects: Collection[str], *options: str) -> None:
        path.unlink(missing_ok=True)
        argv: process.Argv = [self.builder.toolchain.tool("ar"), "qcsD", *options, path]
        self.ctx.run([*argv, *sorted(objects)], self._failure, env=self.env, cwd=self.build)

    def link(
        self, whole: Collection[str], parts: Collection[str]
    ) -> tuple[set[str], set[str]] | None:
        """The `parts` that `whole` needs, and the symbols still missing. None if it fails."""
        self.archive(self.build / "parts.a", parts, "--thin")
        inputs = ["-Wl,--whole-archive", *sorted(whole), "-Wl,--no-whole-archive", "parts.a"]
        argv: process.Argv = [self.builder.toolchain.tool("g++"), *inputs, *_TRIAL_LINK]
        # In the run's log, these warnings would look like the cause of any later failure.
        log, lines = process.Log(self.build / "trial.log"), list[str]()
        if not process.run(argv, log, env=self.env, cwd=self.build, on_line=lines.append).ok:
            return None
        return set(parts).intersection(lines), set(_MISSING.findall("\n".join(lines)))


def _compile_needed(folder: _Folder, sources: Mapping[str, Path], users: list[str]) -> set[str]:
    """The object files that the libraries in `users` reach, or else that the public API does."""
    library, index = recipe.load().deps[folder.name], definitions.Index(sources)
    api = {name for name, path in sources.items() if library.api and path.match(library.api)}
    if not (users or api):
        api = set(sources)
    compiled, wanted = set[str](), api
    while True:
        if wanted:
            folder.compile(wanted)
            compiled |= wanted
        if not (linked := folder.link([*users, *api], compiled - api)):
            folder.ctx.reporter.warn(
                f"a trial link of {folder.name} has failed, so all of its files are compiled"
            )
            folder.compile(sources)
            return set(sources)
        taken, missing = linked
        missing = {each for each in missing if definitions.names_in(each)[0] not in library.borrows}
        guesses = (guess - compiled for guess in index.guesses(missing))
        if not (missing and (wanted := next(filter(None, guesses), set()))):
            folder.ctx.reporter.note(f"compiled {len(compiled)} of its {len(sources)} files")
            return api | taken


def _build(
    ctx: Context, name: str, sources: Sources, builder: ninja.Builder, built: dict[str, Path]
) -> None:
    source, defines = sources[name], _defines(name, builder.toolchain, sources)
    users = [str(root / f"lib{user}.a") for user, root in built.items()]
    # The same in every cache, because the folder's name is in the commands that ccache compares.
    anywhere = {key: value.removeprefix(str(ctx.store.root)) for key, value in defines.items()}
    # Kept until the library is whole, so that an interrupted build resumes.
    path = ctx.store.place("builds", [source.key, anywhere])

    def make(out: Path) -> None:
        trees = {"source": source.path}  # both write into their source
        with reuse.build_folder(ctx, path, trees, _REWRITTEN), builder.environment(ctx) as env:
            folder = _Folder(ctx, name, path, builder, env)
            needed = _compile_needed(folder, folder.configure(defines), users)
            folder.archive(out / f"lib{name}.a", needed)
            for headers in filter(Path.is_dir, (path / "source/include", folder.build / "include")):
                shutil.copytree(headers, out / "include", dirs_exist_ok=True)
            shutil.rmtree(path)

    with deps.blaming(name):
        built[name] = ctx.store.entry("libraries", [path.name, users], make)


def stages(
    ctx: Context, sources: Sources, builder: ninja.Builder, built: dict[str, Path]
) -> dict[str, Callable[[], None]]:
    """Called in order, each adds its library to `built`: a folder with lib<name>.a and include/."""
    names = (name for name in recipe.load().deps if name in sources)
    return {name: partial(_build, ctx, name, sources, builder, built) for name in names}
