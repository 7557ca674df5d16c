"""`containerfile`: a build context that compiles an Ascend stack in upstream's CANN image."""

from __future__ import annotations

import json
import shlex
import shutil
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from string import Template
from typing import Any

import tomli_w

import vllm_forge
from vllm_forge import data
from vllm_forge.backends.ascend import plugin, recipe
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.matrix import ascend, catalog, options
from vllm_forge.matrix.ascend import AscendRequest
from vllm_forge.sources import deps, patches

_SKIPPED = shutil.ignore_patterns("__pycache__", ".git")
_FILE = "Containerfile"


def _write_toolkit(folder: Path) -> None:
    """This very toolkit as a project that pip installs, whether or not there is a checkout."""
    package, ours = folder / "vllm_forge", distribution("vllm-forge")
    shutil.copytree(Path(vllm_forge.__file__).parent, package, ignore=_SKIPPED)
    for part in (data.MATRIX, data.PATCHES, data.RECIPES):
        shutil.copytree(part, package / "_data" / part.name, ignore=_SKIPPED, dirs_exist_ok=True)
    project = {
        "build-system": {"requires": ["hatchling"], "build-backend": "hatchling.build"},
        "project": {
            "name": ours.name,
            "version": ours.version,
            "dependencies": ours.requires,
            "scripts": {entry.name: entry.value for entry in ours.entry_points},
        },
        "tool": {"hatch": {"build": {"ignore-vcs": True}}},
    }
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")


def _options(ctx: Context, request: AscendRequest, own_deps: dict[str, Path]) -> Iterator[Any]:
    """Pairs of an option and its value. A Path is a file of the user's, to be taken along."""
    settings = ctx.settings
    yield from (("--target=", request.target.name), ("--kernels=", "source"))
    for name in ("vllm", "local_version", "build_number"):
        if (value := getattr(settings, name)) is not None:
            yield f"--{name.replace('_', '-')}=", str(value)
    if settings.plugin:
        yield "--plugin=", request.plugin if isinstance(request.plugin, Path) else settings.plugin
    yield from (("--patch=", path) for path in request.patches)
    yield from (("--plugin-patch=", path) for path in request.plugin_patches)
    yield from ((f"--dep={name}=", path) for name, path in own_deps.items())


def _take_along(path: Path, folder: Path, number: int) -> str:
    copy = folder / "inputs" / str(number) / path.name
    copy.parent.mkdir()
    if path.is_dir():
        shutil.copytree(path, copy, ignore=_SKIPPED, symlinks=True)
    else:
        shutil.copyfile(path, copy)
    return str(copy.relative_to(folder))


def containerfile(ctx: Context) -> dict[str, Any]:
    if ctx.settings.target not in catalog.ascend_targets():
        raise invalid_choice(
            "target for a CANN image", ctx.settings.target, catalog.ascend_targets()
        )
    request = ascend.from_settings(ctx.settings, ctx.host)
    target, chosen = request.target, plugin.settle(ctx, request)
    own_deps = options.deps(ctx.settings.dep, target.name, chosen.deps)
    for name, path in own_deps.items():  # a mistake costs less here than inside the image
        deps.settle(name, chosen.deps[name], path)
    for path in request.patches:
        patches.read(path, "user")
    minor = request.python or python.default(chosen.stack.pythons)
    image = chosen.stack.image.replace("{chip}", target.image_word).replace("{python}", minor)
    folder = ctx.settings.out / f"{target.name}-container"
    if folder.exists() and not (folder / "toolkit/vllm_forge").is_dir():
        raise RequestError(f"{folder} exists and is not ours.", "Move it, or choose another --out.")
    given = list(_options(ctx, request, own_deps))
    for _, value in given:
        if isinstance(value, Path) and (
            folder.is_relative_to(value) or value.is_relative_to(folder)
        ):
            raise RequestError(f"{folder} and {value} lie inside each other.", "Change --out.")

    for part in ("toolkit", "inputs"):
        shutil.rmtree(folder / part, ignore_errors=True)
    _write_toolkit(folder / "toolkit")
    (folder / "inputs").mkdir()
    words = ["venv/bin/vllm-forge", "build", f"--python={minor}"]
    for number, (option, value) in enumerate(given):
        words.append(
            option + (_take_along(value, folder, number) if isinstance(value, Path) else value)
        )
    text = Template((recipe.FOLDER / f"{_FILE}.in").read_text(encoding="utf-8")).substitute(
        title=f"vllm-ascend {chosen.stack.plugin} for {target.name}",
        image=image,
        build=json.dumps(words),  # the exec form, which no shell reads
    )
    (folder / _FILE).write_text(text, encoding="utf-8")
    command = ["docker", "build", "--file", folder / _FILE, "--output", ctx.settings.out, folder]
    return {"path": str(folder), "image": image, "command": shlex.join(map(str, command))}
