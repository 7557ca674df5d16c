"""`doctor`: what this host has, what to build for it, and a fix for each problem."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any, Literal

import requests
from packaging.version import Version

from vllm_forge import backends
from vllm_forge.backends.protocol import Note
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.envs.conda import OLDEST_HOST_GLIBC
from vllm_forge.errors import HostError
from vllm_forge.host import numa, resources
from vllm_forge.host.resources import GIB, MIB
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Release
from vllm_forge.network import indexes
from vllm_forge.settings import FLAT, VENDOR_INDEXES, usual_index
from vllm_forge.store.download import STATUS_ADVICE
from vllm_forge.store.http import HEADERS

_FIRST_BUILD_GIB = 12
_SERVING_GIB = 4
_COMPILER_MIB = 2560


def _resources(ctx: Context) -> Iterator[Note]:
    quota, limit = resources.cpu_quota(), resources.cgroup_headroom()
    under = f", under a quota of {quota:g}" if quota else ""
    yield Note("cores", f"{resources.cores()} usable{under}; NUMA nodes: {len(numa.nodes())}")
    free = resources.free_memory()
    detail = f"{free / GIB:.1f} GiB free" + (" within a cgroup's limit" if limit == free else "")
    if free < _SERVING_GIB * GIB:
        compiles = free >= _COMPILER_MIB * MIB
        fix = f"Free some, or raise the container's limit: serving takes {_SERVING_GIB} GiB."
        yield Note("memory", detail, "warning" if compiles else "problem", fix)
    else:
        yield Note("memory", detail)
    shared = resources.free_shared_memory()
    if shared < resources.SHARED_MEMORY:
        fix = f"vLLM then runs only one worker. {resources.SHARED_MEMORY_ADVICE}"
        yield Note("shm", f"{shared // MIB} MiB free in /dev/shm", "warning", fix)
    else:
        yield Note("shm", f"{shared / GIB:.1f} GiB free in /dev/shm")
    root, disk = ctx.store.root, resources.free_disk(ctx.store.root)
    detail, move = f"{disk / GIB:.0f} GiB free for {root}", "move it with VLLM_FORGE_CACHE."
    nearest = resources.nearest_existing(root)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield Note("disk", f"{root} cannot be written", "problem", move.capitalize())
    elif disk < _FIRST_BUILD_GIB * GIB:
        fix = f"A first build takes {_FIRST_BUILD_GIB} GiB. Run `clean`, or {move}"
        yield Note("disk", detail, "warning", fix)
    else:
        yield Note("disk", detail)


def _system(ctx: Context) -> Iterator[Note]:
    glibc, platform = ctx.host.glibc, catalog.platforms().get(ctx.host.arch)
    if not glibc or Version(glibc) < Version(OLDEST_HOST_GLIBC):
        fix = f"vllm-forge needs Linux with glibc {OLDEST_HOST_GLIBC} or later. Use such a "
        yield Note("glibc", glibc or "none", "problem", fix + "machine or container.")
    elif not platform:
        fix = f"Use a machine of one of these architectures: {', '.join(catalog.platforms())}."
        yield Note("arch", ctx.host.arch, "problem", fix)
    elif Version(glibc) < Version(platform.lock_glibc):
        yield Note("glibc", glibc, "warning", f"Build with --glibc {glibc}, for a lock that fits.")
    else:
        yield Note("glibc", glibc)
    found = python.installed(catalog.releases(Release)[-1].pythons)
    listed = ", ".join(f"{each.version} ({provider})" for provider, each in found)
    yield Note("python", listed or "none with its headers, so conda's will be downloaded")


def _mirror(name: str, setting: str, url: str, needed: bool) -> Note:
    status: Literal["warning", "problem"] = "problem" if needed else "warning"
    fix = f"Set VLLM_FORGE_PROXY, or another address with VLLM_FORGE_{setting} or --mirror."
    try:
        with requests.get(url, headers=HEADERS, timeout=10, stream=True) as response:
            code = response.status_code
    except requests.exceptions.SSLError:
        fix = "Name your company's certificate authority in VLLM_FORGE_CA_BUNDLE."
        return Note(name, f"{url} has an untrusted certificate", status, fix)
    except requests.RequestException:
        return Note(name, f"{url} does not answer", status, fix)
    if code == requests.codes.ok:
        return Note(name, url)
    fix = STATUS_ADVICE.get(code, fix)
    return Note(name, f"{url} answers {code}", status, fix)


def _mirrors(ctx: Context, target: str | None) -> Iterator[Note]:
    settings = ctx.settings
    if settings.offline:
        yield Note("mirrors", "not tried, because of --offline")
        return

    def page(index: str, project: str) -> str:
        flat = index.startswith(FLAT)
        return index.removeprefix(FLAT) if flat else f"{index.rstrip('/')}/{project}/"

    wanted = [
        ("index", "INDEX_URL", page(indexes.main_index(settings), "vllm"), True),
        ("conda", "CONDA_CHANNEL", f"{indexes.conda_channel(settings)}/noarch/repodata.json", True),
    ]
    if settings.conda_fallback:
        repodata = f"{settings.conda_fallback.rstrip('/')}/noarch/repodata.json"
        wanted.append(("conda2", "CONDA_FALLBACK", repodata, False))
    if settings.torch_index != "none":
        chosen = settings.torch_index != "auto"
        index = settings.torch_index if chosen else indexes.TORCH_CPU_INDEX
        wanted.append(("torch", "TORCH_INDEX", page(index, "torch"), chosen))
    usual = target and backends.for_target(target).vendor_index()
    for name, package in VENDOR_INDEXES.items():
        chosen = (url := getattr(settings, name)) not in ("auto", "none")
        if chosen or (url == "auto" and usual == usual_index(name)):
            address = page(url if chosen else usual_index(name), package)
            wanted.append((name.removesuffix("_index"), name.upper(), address, chosen))
    with ThreadPoolExecutor() as pool:
        notes = {note.name: note for note in pool.map(lambda each: _mirror(*each), wanted)}
    if "conda2" in notes and (notes["conda"].status, notes["conda2"].status) == ("problem", "ok"):
        notes["conda"] = replace(notes["conda"], status="warning")
    yield from notes.values()


def doctor(ctx: Context) -> dict[str, Any]:
    if asked := ctx.settings.target:
        backends.for_target(asked)  # it refuses an unknown one
    reports = [backend.examine_host(ctx) for backend in backends.every()]
    offers = [each.build_options for each in reversed(reports) if each.build_options]
    options = next(
        (each for each in offers if asked in (None, each["target"])),
        {"target": asked} if asked else {},
    )
    notes = [note for each in reports for note in each.notes]
    notes += [*_resources(ctx), *_system(ctx), *_mirrors(ctx, options.get("target"))]
    words = "".join(f" --{name} {value}" for name, value in options.items())
    report = {
        "host": [asdict(note) for note in notes],
        "target": options.get("target"),
        "isa": options.get("isa"),
        "command": f"vllm-forge build{words}" if options else None,
    }
    if problems := [note for note in notes if note.status == "problem"]:
        raise HostError(
            f"This host has a problem with: {', '.join(note.name for note in problems)}.",
            " ".join(dict.fromkeys(note.fix or "" for note in problems)),
            report=report,
        )
    return report
