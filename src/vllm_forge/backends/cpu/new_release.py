"""`lock`: list a vLLM release for the CPU targets, with the nearest listed one's recipe."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tomli
import tomli_w

from vllm_forge import data
from vllm_forge.backends import common
from vllm_forge.backends.cpu import metadata, request, schema
from vllm_forge.backends.cpu.compile import seen
from vllm_forge.backends.cpu.job import CpuJob
from vllm_forge.backends.cpu.schema import CpuRelease
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.matrix import catalog
from vllm_forge.settings import Settings
from vllm_forge.sources import tree

_KEPT = {"vllm", "cache", "index_url", "conda_channel", "conda_fallback", "env", "offline"}
"""A user's target, patches or torch index must not shape what every user gets."""


def lock(ctx: Context) -> dict[str, Any]:
    matrix = common.matrix_to_write(ctx)
    kept = ctx.settings.model_dump(include=_KEPT) | {"torch_index": "none", "smoke": "audit"}
    texts: dict[Path, str] = {}
    steerings: dict[str, Any] = {}
    for target in schema.targets().values():
        own = {"target": target.name, "onednn": target.onednn[-1]}
        part = ctx.with_settings(Settings.model_validate(kept | own))
        asked = request.from_settings(part.settings, part.host)
        with ctx.stage(target.name) as stage:
            job = CpuJob(part, asked)
            plan, source = job.plan, job.patch(job.fetch())["vllm"]
            made = metadata.make(part, plan, source, python.provide(part, job.plan.interpreter))
            stage.summary = f"{job.patch_count} patches apply"
        name = catalog.tested_lock("runtime", plan.release.version, plan.platform.arch).name
        texts[matrix / data.LOCKS.name / name] = made.lock
        steerings[target.name] = plan.steering.model_dump(exclude_defaults=True)

    release, file = plan.release, job.plan.origin.archive
    listed = next((r for r in catalog.releases(CpuRelease) if r.version == release.version), None)
    path = Path("releases", f"{release.version}.toml")
    if listed:  # its own words and comments stay
        lacking = {name: row for name, row in steerings.items() if name not in listed.targets}
        text = (data.MATRIX / path).read_text(encoding="utf-8")
        text += "\n" + tomli_w.dumps({"targets": lacking}) if lacking else ""
    else:
        assert file is not None
        head = release.model_dump(exclude={"source", "targets"})
        text = tomli_w.dumps(head | {"source": file.model_dump(), "targets": steerings})
    tomli.loads(text)
    texts[matrix / path] = text
    for place, content in texts.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_text(content, encoding="utf-8")
    known, source_tree = seen.nearest(release), tree.unpacked(ctx, job.fetch()["vllm"])
    return {
        "vllm": release.version,
        "torch": release.torch,
        "recipe": asked.release.version,
        "seen": known.release,
        "changed": seen.changes(source_tree, known, seen.replaced()),
        "files": sorted(map(str, texts)),
    }
