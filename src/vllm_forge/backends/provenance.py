"""The record of what went into a wheel: inside it, and in its manifest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm_forge.context import Context
from vllm_forge.envs import own_packages
from vllm_forge.matrix import catalog
from vllm_forge.sources.deps import Dep
from vllm_forge.sources.origin import Origin
from vllm_forge.sources.tree import Patch, Source
from vllm_forge.store.digest import toolkit_sha256, tree_sha256
from vllm_forge.wheels import assemble, result, sbom
from vllm_forge.wheels.manifest import DepBuilt, File, GitState, PackagesAsked
from vllm_forge.wheels.wheel import Wheel, read_wheel


def made_from(origin: Origin, patches: Iterable[Patch]) -> list[tuple[str, str]]:
    """By content alone: what a folder or a patch is called is no input of the wheel."""
    facts = [("source", origin.sha256)]
    for number, patch in enumerate(patches, 1):
        facts.append((f"patch:{number}", patch.sha256))
        facts += [(f"pull-request:{patch.pull[0]}", patch.pull[1])] if patch.pull else []
    return facts


def git_state(origin: Origin) -> GitState | None:
    """For the manifest alone: the same files give the same wheel from any commit."""
    found = origin.revision
    return GitState(commit=found.commit, clean=found.clean) if found else None


def recorded(
    ctx: Context,
    origin: Origin,
    patches: Mapping[str, Iterable[Patch]],
    deps: Iterable[Dep],
    wheels: Iterable[Wheel],
    lock: str,
) -> dict[str, Any]:
    """The keys of a manifest that every back end fills alike. `patches` is by project."""
    own = own_packages.read(ctx)
    asked = PackagesAsked(
        requirements=own.requirements,
        wheels=tuple(map(File.of, own.wheels)),
        constraints=own.constraints,
    )
    return {
        "own_packages": asked if own else None,
        "forge_version": version("vllm-forge"),
        "build_number": ctx.settings.build_number,
        "wheels": [File.of(wheel.path) for wheel in wheels],
        "lock": result.describe_lock(lock),
        "deps": [
            DepBuilt(name=dep.name, commit=dep.commit, sha256=None if dep.commit else dep.identity)
            for dep in deps
        ],
        "git": git_state(origin),
        "patches": [
            {"name": patch.name, "origin": patch.origin, "sha256": patch.sha256, "project": project}
            | dict(zip(("pull_request", "commit"), patch.pull or (), strict=False))
            for project, series in patches.items()
            for patch in series
        ],
        "auto": ctx.choices,
        "timings": ctx.timings,
    }


def toolkit() -> File:
    return File(file="vllm-forge", sha256=toolkit_sha256())


def inputs(origin: Origin, recipe: Path) -> dict[str, File]:
    return {
        "source": File(file=origin.name, sha256=origin.sha256),
        "recipe": File(file=recipe.name, sha256=tree_sha256(recipe)),
        "toolkit": toolkit(),
        "build_tools": File.of(catalog.build_tools_lock()),
    }


def from_source(dep: Dep, source: Source) -> sbom.Part:
    sha256 = None if dep.commit else dep.identity
    licence = catalog.defaults().licences.get(dep.name)
    return sbom.Part(dep.name, dep.commit, licence, None, sha256, sbom.texts(source.path))


def finish(
    ctx: Context,
    compiled: Path,
    facts: Sequence[tuple[str, str]],
    parts: Callable[[Wheel], Sequence[sbom.Part]] = lambda _: (),
    shipped: Mapping[str, Path] = {},
    added: Mapping[str, str] = {},
) -> Path:
    """`parts` must follow from `compiled`. `shipped` and `added` are as for `assemble`."""

    def make(out: Path) -> None:
        wheel = read_wheel(compiled)
        assemble.assemble(
            compiled, shipped, {**added, **sbom.files(wheel, parts(wheel), facts)}, out
        )

    inputs = [compiled, facts, {name: str(path) for name, path in shipped.items()}, added]
    return ctx.store.entry("wheels", inputs, make) / compiled.name
