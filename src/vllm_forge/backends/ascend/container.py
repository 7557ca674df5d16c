"""`containerfile`: a build context that compiles an Ascend stack in upstream's CANN image."""

from __future__ import annotations

import json
import shlex
from string import Template
from typing import Any

from packaging.version import Version

from vllm_forge.backends.ascend import plan, recipe
from vllm_forge.backends.ascend.releases import default_stack, plugin
from vllm_forge.backends.ascend.request import from_settings
from vllm_forge.bundles import engine, toolkit
from vllm_forge.bundles.folder import build_context
from vllm_forge.bundles.inputs import Inputs
from vllm_forge.context import Context
from vllm_forge.envs import own_packages, python
from vllm_forge.matrix import options
from vllm_forge.settings import flag, mirrors
from vllm_forge.sources import deps, patches, pulls

_FILE = "Containerfile"
_PASSED_ON = {"target", "plugin", "local_version", "build_number", "mirror"}


def write(ctx: Context) -> dict[str, Any]:
    settings = ctx.settings
    request = default_stack.pick(ctx, from_settings(settings, ctx.host))
    target, chosen = request.target, plugin.identify(ctx, request)
    # A mistake costs less here than inside the image.
    own_deps = options.deps(settings.dep, target.name, chosen.deps)
    located = [deps.locate(ctx, name, chosen.deps[name], path) for name, path in own_deps.items()]
    for path in request.patches:
        patches.read(path, "user")
    vllm = plan.vllm_origin(ctx, request, chosen.stack)
    minor = request.python or python.default(chosen.stack.pythons)
    image = chosen.stack.image.replace("{chip}", target.image_word).replace("{python}", minor)
    folder = settings.out / f"{target.name}-container"
    with build_context(ctx, folder, "inputs") as draft:
        inputs = Inputs(draft)
        inputs.add_source("source", vllm)
        inputs.add_source("plugin", chosen.origin)
        inputs.add_patches("patch", pulls.before(ctx, vllm, request.patches))
        inputs.add_patches("plugin_patch", pulls.before(ctx, chosen.origin, request.plugin_patches))
        inputs.add_packages(own_packages.read(ctx))
        inputs.add_deps(located)
        plain = settings.model_dump(include=_PASSED_ON, exclude_none=True)
        plain |= {"vllm": chosen.stack.vllm, "python": minor, "kernels": "source"}
        if isinstance(request.plugin, Version):  # --vllm alone might pick another release there
            plain["plugin"] = chosen.stack.plugin
        given = {name: [value] for name, value in plain.items()} | inputs.options
        words = [f"{flag(name)}={value}" for name, values in given.items() for value in values]
        words += ["--require-smoke"] if settings.require_smoke else []
        wheel = toolkit.wheel(draft / "toolkit").relative_to(draft)
        index = ["--index-url", mirrors()[settings.mirror]["index_url"]] if settings.mirror else []
        text = Template((recipe.FOLDER / f"{_FILE}.in").read_text(encoding="utf-8")).substitute(
            title=f"vllm-ascend {chosen.stack.plugin} for {target.name}",
            image=image,
            # The exec form, which no shell reads.
            install=json.dumps(["venv/bin/pip", "install", *index, str(wheel)]),
            build=json.dumps(["venv/bin/vllm-forge", "build", *words]),
        )
        (draft / _FILE).write_text(text, encoding="utf-8")
    found = engine.find(ctx, settings.engine or "none")
    command = [found or "docker", "build", "--file", str(folder / _FILE)]
    command += ["--output", str(settings.out), str(folder)]
    if found:
        engine.build(ctx, command)
    return {"path": str(folder), "image": image, "engine": found, "command": shlex.join(command)}
