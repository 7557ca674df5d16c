"""vLLM's own wheel, for no device: upstream's metadata, which the package's files join later."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tomli_w

from vllm_forge import process
from vllm_forge.backends import common, upstream
from vllm_forge.context import Context, Failure
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import BuildError
from vllm_forge.sources.tree import Source
from vllm_forge.wheels import repair


def wheel(
    ctx: Context, source: Source, table: dict[str, Any], build_number: int | None, tools: Venv
) -> Path:
    settings = {
        "project": table,
        "tool": {
            "scikit-build": {
                "sdist": {"inclusion-mode": "manual"},
                "wheel": {
                    "cmake": False,
                    "packages": [],
                    "build-tag": str(build_number or ""),
                    "reproducible": True,
                },
            }
        },
    }

    def make(out: Path) -> None:
        with ctx.store.scratch() as project:
            upstream.copy_licences(table, source, project)
            (project / "pyproject.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
            ctx.run(
                common.build_wheel(tools, out),
                Failure(BuildError, "vLLM's wheel could not be packed.", "Check your patches."),
                env=process.environment(path=[tools.bin]) | {"SOURCE_DATE_EPOCH": repair.EPOCH},
                cwd=project,
            )

    return next(ctx.store.entry("compiled", [source.key, settings, tools], make).glob("*.whl"))
