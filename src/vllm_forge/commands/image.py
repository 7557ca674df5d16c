"""`image` and `containerfile`: build contexts that serve with a result, or that compile one."""

from __future__ import annotations

import json
import re
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path
from string import Template
from typing import Any

from vllm_forge import backends, data
from vllm_forge.bundles import engine, toolkit
from vllm_forge.bundles.folder import build_context
from vllm_forge.context import Context
from vllm_forge.envs import python, uv
from vllm_forge.errors import RequestError
from vllm_forge.installing import packages
from vllm_forge.installing.packages import Packages
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import DataFile
from vllm_forge.publishing import fetch
from vllm_forge.settings import mirrors
from vllm_forge.store import files
from vllm_forge.wheels import manifest
from vllm_forge.wheels.artifact import open_result
from vllm_forge.wheels.manifest import Manifest

_RECIPE = data.RECIPES / "image"
_FILE = "Containerfile"
_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}
_LARGE = ("nvidia-cu(dnn|blas)", "nvidia-", "torch")
"""The packages of each layer that comes before the rest. Each group has under 2 GB."""
_SETTINGS = "--mount=type=secret,id=settings,target=/forge/vllm-forge.toml"
_INSTALL = (
    *("sh", "-c", 'VLLM_FORGE_CACHE=/forge/cache "$@" && rm -rf /forge/cache', "sh"),
    *("/opt/forge/bin/vllm-forge", "install"),
)
"""The cache goes in the same step, so no layer holds it. The shell does not read the arguments."""


class _Recipe(DataFile):
    base: str
    systems: dict[str, str]


def _reference(text: str) -> str:
    """It goes into the Containerfile as it is, and parts of it come from a manifest."""
    if not re.fullmatch(r"\w[\w./:@-]*", text, re.ASCII):
        raise RequestError(f"{text!r} is not the name of an image.", "Check --tag and --base.")
    return text


def _run_line(program: str, record: Manifest, tag: str) -> str:
    hardware = backends.for_result(record).container_options(record)
    words = [program, "run", "--shm-size=4g", "--publish=127.0.0.1:8000:8000", *hardware]
    return shlex.join([*words, tag, "MODEL"])


def _layers(wanted: Packages) -> dict[str, Packages]:
    """Each holds the one before it. An engine needs room for four copies of the layer it writes."""
    layers: dict[str, Packages] = {}
    held: dict[str, uv.Pin] = {}
    for pattern in _LARGE:
        if more := {
            n: pin
            for n, pin in uv.pins(wanted.lock).items()
            if re.match(pattern, n) and n not in held
        }:
            held |= more
            part = {"lock": "".join(pin.text for pin in held.values()), "cxx_compiler": False}
            layers[f"dependencies-{len(layers) + 1}"] = wanted.model_copy(
                update=part | {"extras": {}, "extras_lock": ""}
            )
    return layers | {"dependencies": wanted}


def _containerfile(
    ctx: Context, record: Manifest, tag: str, wheel: Path, layers: Iterable[str]
) -> str:
    recipe, mirror = catalog.read(_RECIPE / "recipe.toml", _Recipe), ctx.settings.mirror
    backend, asked = backends.for_result(record), ctx.settings.base
    if asked is None or asked in recipe.systems:
        asked = backend.base_image(record, asked) or recipe.systems.get(asked or "", recipe.base)
    compilers = record.requires.cxx_compiler and not backend.installs_compiler
    index = ["--index-url", mirrors()[mirror]["index_url"]] if mirror else []
    # The exec form, which no shell reads.
    pip = ["/opt/forge/bin/pip", "install", "--no-cache-dir", *index, f"toolkit/{wheel.name}"]
    options = ["--prefix=/opt/vllm", "--env=conda", "--other-host"]
    options += [f"--mirror={mirror}"] if mirror else []
    return Template((_RECIPE / f"{_FILE}.in").read_text(encoding="utf-8")).substitute(
        title=json.dumps(f"vLLM {record.version} for {record.target}"),
        base=_reference(asked),
        run=_run_line("docker", record, tag),
        prepare=json.dumps(["sh", "prepare.sh", *["--compiler"] * compilers]),
        toolkit=json.dumps(pip),
        dependencies="\n".join(
            f"COPY {name} {name}\nRUN {_SETTINGS} {json.dumps([*_INSTALL, name, *options])}"
            for name in layers
        ),
        install=json.dumps([*_INSTALL, "result", *options]),
    )


def image(ctx: Context, path: str) -> dict[str, Any]:
    artifact, record = open_result(fetch.result(ctx, path))
    if record.arch not in _PLATFORMS:
        raise RequestError(f"This result is for {record.arch}.", "Upgrade vllm-forge.")
    name = re.sub(
        r"[^\w.-]", "-", f"{record.target}-{artifact.path.resolve().name}", flags=re.ASCII
    )
    tag, folder = _reference(ctx.settings.tag or f"vllm:{name}"), ctx.settings.out / "images" / name
    minor = record.requires.python
    wanted = packages.of(
        ctx,
        artifact,
        backends.for_result(record).installs_compiler,
        lambda: python.provide(ctx, python.choose(ctx, [minor])),
    )
    with build_context(ctx, folder, "result") as draft:
        for layer, part in (layers := _layers(wanted)).items():
            files.write(draft / layer / packages.FILE_NAME, part.model_dump_json(indent=2))
            for sha256, wheel in ctx.store.private_wheels.items():
                if sha256 in part.lock + part.extras_lock:
                    shutil.copyfile(wheel, draft / layer / wheel.name)
        text = _containerfile(ctx, record, tag, toolkit.wheel(draft / "toolkit"), layers)
        (draft / _FILE).write_text(text, encoding="utf-8")
        shutil.copyfile(_RECIPE / "prepare.sh", draft / "prepare.sh")
        held = (record.lock, *record.wheels, *record.private_wheels)
        for file in (manifest.FILE_NAME, *(each.file for each in held)):
            shutil.copyfile(artifact.path / file, draft / "result" / file)
    found = engine.find(ctx, ctx.settings.engine or "auto")
    argv = [found or "docker", "build", "--file", str(folder / _FILE), "--tag", tag]
    argv += ["--format", "docker"] if found == "podman" else []  # OCI's has no health check
    argv += ["--platform", _PLATFORMS[record.arch], str(folder)]
    if found:
        engine.build(ctx, argv)
    return {
        "path": str(folder),
        "tag": tag,
        "engine": found,
        "command": shlex.join(argv),
        "run": _run_line(found or "docker", record, tag),
    }


def containerfile(ctx: Context) -> dict[str, Any]:
    return backends.for_target(ctx.settings.target).container(ctx)
