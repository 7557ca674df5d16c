"""`audit` and `smoke`: check a result folder, or any wheel of vLLM or of its Ascend plugin."""

from __future__ import annotations

from typing import Any

from vllm_forge.bundles import contents
from vllm_forge.commands import check_ascend, check_cpu
from vllm_forge.commands.subject import open_subject
from vllm_forge.context import Context
from vllm_forge.errors import invalid_choice
from vllm_forge.matrix import catalog


def audit(ctx: Context, path: str) -> dict[str, Any]:
    known = [*catalog.targets(), *catalog.ascend_targets()]
    if ctx.settings.target not in (None, *known):
        raise invalid_choice("target", ctx.settings.target, known)
    subject = open_subject(path)
    return (check_ascend.audit if subject.is_ascend else check_cpu.audit)(ctx, subject)


def smoke(ctx: Context, path: str) -> dict[str, Any]:
    subject = open_subject(path)
    contents.use(ctx, with_options=False)
    return (check_ascend.smoke if subject.is_ascend else check_cpu.smoke)(ctx, subject)
