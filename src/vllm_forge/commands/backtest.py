"""`backtest`: meet each vLLM release as if it were new, with the data of the releases before it."""

from __future__ import annotations

from typing import Any

from vllm_forge import backends, pipeline
from vllm_forge.context import Context
from vllm_forge.errors import BuildError, CheckError, RequestError, invalid_choice
from vllm_forge.network import indexes
from vllm_forge.sources import listing


def _try(ctx: Context, version: str, target: str) -> dict[str, Any]:
    row: dict[str, Any] = {"vllm": version, "target": target, "recipe": None}
    with ctx.store.scratch() as out:
        level = ctx.settings.smoke
        own = ctx.with_settings(vllm=version, target=target, smoke=level or "audit", out=out)
        try:
            job, row["recipe"] = backends.for_target(target).backtest_job(own)
            if level:
                pipeline.build(own, job)
            else:
                ready = pipeline.prepare(own, job)
                with own.stage("configure"):
                    ready.configure()
        except (BuildError, CheckError, RequestError) as error:
            ctx.reporter.warn(f"{error.message} {error.advice}")
            return row | {"status": "failed", "reason": error.message}
    return row | {"status": "passed", "reason": None}


def backtest(ctx: Context) -> dict[str, Any]:
    settings = ctx.settings
    oldest = {
        target: version
        for backend in backends.every()
        if (version := backend.oldest_backtested())
        for target in backend.targets()
    }
    if settings.target not in (None, *oldest):
        raise invalid_choice("target for a back-test", settings.target, oldest)
    pairs = [
        (str(version), target)
        for version in listing.final_releases(ctx, indexes.main_index(settings), "vllm")
        for target in oldest
        if version > oldest[target] and settings.target in (None, target)
    ]
    if not (chosen := [pair for pair in pairs if settings.vllm in (None, pair[0])]):
        raise invalid_choice("release for a back-test", settings.vllm, dict(pairs))
    rows = [_try(ctx, *pair) for pair in chosen]
    if failed := [f"{row['vllm']} for {row['target']}" for row in rows if row["reason"]]:
        raise BuildError(
            f"The data of earlier releases does not build {', '.join(failed)}.",
            "Correct the steps that the warnings above name.",
            report={"releases": rows},
        )
    return {"releases": rows}
