"""Which vLLM is meant. One that is not listed borrows the recipe of the nearest that is."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from vllm_forge.backends.cpu import recipe, schema
from vllm_forge.backends.cpu.request import CpuRequest, nearest_release
from vllm_forge.backends.cpu.schema import CpuRelease, CpuTarget
from vllm_forge.context import Context
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog
from vllm_forge.sources import git, listing, origin, tree
from vllm_forge.sources.origin import Origin

_REQUIREMENTS = "requirements/cpu.txt"


def torch_pin(source: Path) -> str:
    path = source / _REQUIREMENTS
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    if not (found := re.search(r"(?m)^torch *== *(\d+(\.\d+)+)", text)):
        raise RequestError(
            f"vLLM's {_REQUIREMENTS} does not pin torch, and its kernels fit one release only.",
            "Restore its `torch==` line.",
        )
    return found[1]


def _companions(source: Path, target: CpuTarget) -> tuple[str, ...]:
    files = (source / "CMakeLists.txt", *source.glob("cmake/**/*.cmake"))
    words = set(re.findall(rb"\w+", b" ".join(f.read_bytes() for f in files if f.is_file())))
    known = (each for variant in target.variants for each in variant.companions)
    return tuple(each.name for each in known if each.module.encode() in words)


def at_main(ctx: Context, request: CpuRequest) -> CpuRequest:
    """Upstream tags a release on a branch of its own, so the nearest tag would be too old."""
    url = ctx.settings.vllm_repository
    repository, commit = git.fetch(ctx, git.Address(url, "HEAD"))
    tags = re.findall(r"(?m)^v(\d+)\.(\d+)\.\d+$", git.ask(repository, "tag").stdout)
    major, minor = max(
        [*((int(a), int(b)) for a, b in tags), Version(request.release.version).release[:2]]
    )
    count = int(git.ask(repository, "rev-list", "--count", commit).stdout)
    version = Version(f"{major}.{minor + 1}.0.dev{count}")
    ctx.chose("vllm", version, f"main is at {commit}")
    return replace(request, vllm=version, source=f"{url}@{commit}", commit=f"g{commit[:9]}")


def identify(ctx: Context, request: CpuRequest) -> tuple[CpuRelease, Origin]:
    """Only a listed release is known without its source."""
    target, version = request.target, request.vllm or Version(request.release.version)
    if request.source:
        found, version = origin.own_vllm(
            ctx, request.source, request.vllm, Version(recipe.load().oldest_release)
        )
    elif version == Version(request.release.version):
        return request.release, origin.released("vllm", request.release.source)
    else:
        known = catalog.release(str(version))
        file = known.source if known else listing.published(ctx, "vllm", str(version))[0]
        found = origin.released("vllm", file)
        version = Version(file.file.removeprefix("vllm-").removesuffix(".tar.gz"))
    nearest = request.release if request.vllm else nearest_release(version, target)
    if version == Version(nearest.version):
        version = Version(nearest.version)  # 0.35 is written 0.35.0
    source = tree.unpacked(ctx, found.fetch(ctx))
    torch = torch_pin(source)
    why = f"the nearest listed to {found.name}, which is vLLM {version} and pins torch {torch}"
    ctx.chose("recipe", nearest.version, why)
    borrowed = nearest.targets[target.name]
    ours = tuple(name for name in borrowed.patches if tree.covers(name, version))
    steering = borrowed.model_copy(
        update={"patches": ours, "companions": _companions(source, target)}
    )
    changes = {"version": str(version), "torch": torch, "targets": {target.name: steering}}
    is_its_own = version == Version(nearest.version)
    return nearest.model_copy(update=changes | {"borrowed": not is_its_own}), found


def known_before(version: Version, target: CpuTarget) -> CpuRelease:
    """Before the first listed release, that is the steps that the oldest supported one takes."""
    listed, oldest = schema.releases(target), recipe.load().oldest_release
    if earlier := [each for each in listed if Version(each.version) < version]:
        return earlier[-1].model_copy(update={"is_backtested": True})
    steering = listed[0].targets[target.name]
    ours = tuple(name for name in steering.patches if tree.covers(name, Version(oldest)))
    targets = {target.name: steering.model_copy(update={"patches": ours})}
    return listed[0].model_copy(
        update={"version": oldest, "targets": targets, "is_backtested": True}
    )
