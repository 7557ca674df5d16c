"""`image` and `containerfile`: build contexts that serve with a result, or that compile one."""

from __future__ import annotations

import json
import re
import shlex
import shutil
from pathlib import Path
from string import Template
from typing import Any

from vllm_forge import backends, data
from vllm_forge.bundles import engine, toolkit
from vllm_forge.bundles.folder import build_context
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import DataFile
from vllm_forge.serving import packages
from vllm_forge.settings import mirrors
from vllm_forge.store import files
from vllm_forge.wheels import manifest
from vllm_forge.wheels.artifact import open_result
from vllm_forge.wheels.manifest import Manifest

_RECIPE = data.RECIPES / "image"
_FILE = "Containerfile"
_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}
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
    words = [program, "run", "--shm-size=1g", "--publish=127.0.0.1:8000:8000", *hardware]
    return shlex.join([*words, tag, "MODEL"])


def _containerfile(ctx: Context, record: Manifest, tag: str, wheel: Path) -> str:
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
        dependencies=json.dumps([*_INSTALL, "dependencies", *options]),
        install=json.dumps([*_INSTALL, "result", *options]),
    )


def image(ctx: Context, path: str) -> dict[str, Any]:
    artifact, record = open_result(path)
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
        files.write(draft / "dependencies" / packages.FILE_NAME, wanted.model_dump_json(indent=2))
        text = _containerfile(ctx, record, tag, toolkit.wheel(draft / "toolkit"))
        (draft / _FILE).write_text(text, encoding="utf-8")
        shutil.copyfile(_RECIPE / "prepare.sh", draft / "prepare.sh")
        for file in (manifest.FILE_NAME, record.lock.file, *(w.file for w in record.wheels)):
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
