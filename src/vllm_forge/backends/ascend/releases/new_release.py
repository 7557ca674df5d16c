"""`newer` and `lock` for Ascend: find a plugin release that is not listed, and list it."""

from __future__ import annotations

import re
from typing import Any

import tomli
import tomli_w
from packaging.version import Version

from vllm_forge import data
from vllm_forge.backends import common
from vllm_forge.backends.ascend import lock, request, schema
from vllm_forge.backends.ascend.releases import default_stack, plugin, published
from vllm_forge.backends.ascend.releases.plugin import Plugin
from vllm_forge.backends.ascend.schema import Ascend
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.errors import RequestError
from vllm_forge.matrix import catalog
from vllm_forge.sources import listing, origin, tree

_OURS = re.compile(r"(?ms)^\[+ascend[].].*?(?=^\[+(?!\[|ascend[].])|\Z)")
"""A table of this back end in a release's file."""


def newer(ctx: Context) -> str | None:
    """The newest final release after every listed one. It may replace a listed candidate."""
    listed = max(Version(each.stack.plugin) for each in schema.stacks())
    finals = (each for each in published.sources(ctx) if not each.is_prerelease and each > listed)
    return str(newest) if (newest := max(finals, default=None)) else None


def _head(ctx: Context, chosen: Plugin) -> str:
    """The release's file without our tables, or a new one."""
    vllm = chosen.stack.vllm
    if (path := data.MATRIX / f"releases/{vllm}.toml").exists():
        return _OURS.sub("", path.read_text(encoding="utf-8")).rstrip() + "\n"
    file, nearest = listing.published(ctx, "vllm", vllm)[0], chosen.release
    source = tree.unpacked(ctx, origin.released("vllm", file).fetch(ctx))
    pin = re.search(
        r"(?m)^torch *== *([\d.]+)", (source / "requirements/cpu.txt").read_text("utf-8")
    )
    own = {"version": vllm, "torch": pin[1] if pin else nearest.torch, "source": file.model_dump()}
    return tomli_w.dumps(nearest.model_dump() | own)


def write(ctx: Context) -> dict[str, Any]:
    """The locks are made without Huawei's index, as the packages that only it has are pinned."""
    matrix = common.matrix_to_write(ctx)
    ctx = ctx.with_settings(
        target="ascend-910b",
        torch_index="none",
        patch=(),
        plugin_patch=(),
        pr=(),
        plugin_pr=(),
        with_=(),
        constraint=(),
        source=None,
        python=None,
        cann=None,
    )
    asked = default_stack.pick(ctx, request.from_settings(ctx.settings, ctx.host))
    if isinstance(asked.plugin, str):
        raise RequestError("Only a published release can be listed.", "Give --plugin a version.")
    chosen = plugin.identify(ctx, asked)
    stack, texts = chosen.stack, {}
    assert chosen.origin.archive is not None
    part = ctx.with_settings(ascend_index="none")
    interpreter = python.provide(part, python.choose(part, stack.pythons))
    for arch in asked.target.arches:
        with ctx.stage(arch):
            platform = catalog.platforms()[arch].with_lock_for(chosen.listed.glibc)
            made = lock.without_building(part, asked, chosen, platform, interpreter)[0]
        texts[matrix / data.LOCKS.name / catalog.tested_lock("ascend", stack.plugin, arch).name] = (
            made.text
        )
    own = {"source": chosen.origin.archive, "wheels": chosen.wheels, "deps": chosen.deps}
    table = Ascend(glibc=chosen.listed.glibc, patches=chosen.listed.patches, stack=stack, **own)  # type: ignore[arg-type]
    text = (
        _head(ctx, chosen) + "\n" + tomli_w.dumps({"ascend": table.model_dump(exclude_none=True)})
    )
    tomli.loads(text)
    if not isinstance(asked.plugin, Ascend):  # a listed release keeps its file
        texts[matrix / f"releases/{stack.vllm}.toml"] = text
    for path, content in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    return {
        "vllm": stack.vllm,
        "torch": stack.torch,
        "recipe": chosen.listed.stack.vllm,
        "files": sorted(map(str, texts)),
    }
