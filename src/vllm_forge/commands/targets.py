"""`targets`: what can be built."""

from __future__ import annotations

from typing import Any

from vllm_forge.context import Context
from vllm_forge.matrix import catalog


def targets(ctx: Context) -> dict[str, Any]:
    rows = []
    for target in catalog.targets().values():
        releases = catalog.releases(target)
        variants = [
            variant.model_dump(include={"name", "aliases", "runs_on", "cpu_flags"})
            | {"runs_here": ctx.host.arch == target.arch and not variant.lacking(ctx.host.flags)}
            for variant in target.variants
        ]
        rows.append(
            {
                "name": target.name,
                "description": target.description,
                "backend": target.backend,
                "arches": [target.arch],
                "platform_tag": target.platform_tag,
                "releases": [release.version for release in releases],
                "pythons": releases[-1].pythons,
                "isa": target.isa_choices,
                "onednn": ["auto", *target.onednn],
                "variants": variants,
            }
        )
    fields = {"plugin", "vllm", "torch", "torch_npu", "cann", "pythons"}
    stacks = [
        row.stack.model_dump(include=fields) | {"glibc": row.glibc} for row in catalog.stacks()
    ]
    for chip in catalog.ascend_targets().values():
        rows.append(
            chip.model_dump(include={"name", "description", "backend", "arches", "soc_version"})
            | {
                "releases": [stack["vllm"] for stack in stacks],
                "kernels": ["auto", "source", *["prebuilt"] * chip.prebuilt],
                "stacks": stacks,
            }
        )
    return {"targets": rows}
