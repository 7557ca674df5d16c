"""`rebuild`: build a result again from its manifest, and say whether the bytes are the same."""

from __future__ import annotations

import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_forge import backends, pipeline
from vllm_forge.backends import provenance
from vllm_forge.context import Context
from vllm_forge.errors import CheckError, RequestError
from vllm_forge.matrix import options
from vllm_forge.publishing import fetch
from vllm_forge.settings import FLAGS, Settings, flag
from vllm_forge.sources import origin, patches
from vllm_forge.wheels import differences
from vllm_forge.wheels.artifact import Artifact, open_artifact
from vllm_forge.wheels.manifest import Manifest

_FROM_ELSEWHERE = ("downloads", "uv", "conda", "venvs", "torch", "deps", "repositories", "answers")
"""The parts of the cache that hold nothing that we compiled. Only these are used again."""
_PROJECTS = {
    "vllm": ("source", "patch", "pr"),
    "vllm-ascend": ("plugin", "plugin_patch", "plugin_pr"),
}


def _inputs(ctx: Context, record: Manifest, asked: dict[str, Any]) -> Iterator[str]:
    """Add the sources and the patches to `asked`, and yield those that are lacking."""
    for project, (source, patch, pr) in _PROJECTS.items():
        file, text = record.inputs.get(source), getattr(ctx.settings, source)
        if (
            file
            and (found := re.fullmatch(r"[^@]+@([0-9a-f]{40})", file.file))
            and "+g" in asked["vllm"]
        ):
            text = text or f"{ctx.settings.vllm_repository}@{found[1]}"
        if (file and not re.fullmatch(r"vllm(_ascend)?-\d[\w.]*\.tar\.gz", file.file)) or text:
            asked[source] = text
            if file and not (
                text and origin.own(ctx, project, text, flag(source)).sha256 == file.sha256
            ):
                state = record.git if source == "source" else record.plugin and record.plugin.git
                commit = (
                    f", at commit {state.commit}{'' if state.clean else ' with changes'}"
                    if state
                    else ""
                )
                yield f"{flag(source)}: {file.file}{commit} (sha256 {file.sha256})"
        given = {
            patches.read(path, "user").sha256: path
            for path in options.patch_files(getattr(ctx.settings, patch))
        }
        own = [each for each in record.patches if (each.origin, each.project) == ("user", project)]
        pulled = [each for each in own if each.commit and each.sha256 not in given]
        asked[pr] = [f"{each.pull_request}@{each.commit}" for each in pulled]
        asked[patch] = [given[each.sha256] for each in own if each.sha256 in given]
        for each in own:
            if each not in pulled and each.sha256 not in given:
                yield f"{flag(patch)}: {each.name} (sha256 of its changes {each.sha256})"
    supplied = {text.partition("=")[0] for text in ctx.settings.dep}
    for dep in record.deps:
        if not (dep.commit or record.plugin or dep.name in supplied):
            yield f"--dep: {dep.name} (sha256 {dep.sha256})"


def _settings(ctx: Context, artifact: Artifact, record: Manifest, cache: Path) -> Settings:
    """Of the user's own options, only those of `rebuild` count."""
    own, labels = backends.for_result(record).options_of(record)
    commit = (
        labels.pop(0)
        if labels
        and Version(record.vllm).is_devrelease
        and re.fullmatch(r"g[0-9a-f]{7,40}", labels[0])
        else None
    )
    label = ".".join(labels)
    asked: dict[str, Any] = {
        "target": record.target,
        "vllm": "+".join(filter(None, [record.vllm, commit])),
        "python": record.requires.python,
        "glibc": record.requires.lock_glibc,
        "build_number": record.build_number,
        "local_version": None if re.fullmatch(r"(p[0-9a-f]{8})?", label) else label,
        **own,
    }
    if added := record.own_packages:
        asked["with_"] = [*added.requirements, *map(str, artifact.private_wheels)]
        (file := cache / "constraints.txt").write_text("\n".join(added.constraints), "utf-8")
        asked["constraint"] = [str(file)]
    if record.torch.flavour == "cuda":
        asked["torch_index"] = "none"
    if lacking := list(_inputs(ctx, record, asked)):
        raise RequestError(
            "\n".join(["This result was built from inputs that were not given.", *lacking]),
            "Get them from the person who built it, and name them with those options.",
            report={"lacking": lacking},
        )
    others = {name for name, each in FLAGS.items() if "rebuild" not in each.tasks.split()}
    fixed = {"cache": cache, "out": cache / "dist", "compile_cache": None, "smoke": "audit"}
    return Settings.model_validate(ctx.settings.model_dump(exclude=others) | asked | fixed)


def _other_toolkit(record: Manifest) -> str | None:
    own = provenance.toolkit()
    if record.inputs.get("toolkit") == own:
        return None
    theirs = record.inputs.get("toolkit")
    return (
        f"It was built by vllm-forge {record.forge_version} "
        f"({theirs.sha256[:12] if theirs else 'an earlier release'}), and this is "
        f"{version('vllm-forge')} ({own.sha256[:12]})."
    )


def rebuild(ctx: Context, path: str) -> dict[str, Any]:
    artifact = open_artifact(fetch.result(ctx, path))
    if not (record := artifact.record):
        raise RequestError(f"{path} is a lone wheel, with no manifest.", "Name its result folder.")
    if toolkit := _other_toolkit(record):
        ctx.reporter.warn(f"the bytes may differ. {toolkit}")
    with ctx.store.scratch() as cache:
        ctx.store.for_uv()
        for kind in _FROM_ELSEWHERE:
            (ctx.store.root / kind).mkdir(exist_ok=True)
            (cache / kind).symlink_to(ctx.store.root / kind)
        fresh = Context(_settings(ctx, artifact, record, cache), ctx.reporter)
        fresh.log, fresh.preferred_lock = ctx.log, artifact.lock
        folder, again = pipeline.build(fresh, backends.for_result(record).job(fresh))
        found = differences.between(artifact, open_artifact(str(folder)))
        del found["checks"]  # only the audit has run
    result = {
        "same": again.wheels == record.wheels,
        "wheels": [wheel.model_dump() for wheel in again.wheels],
        "differences": found,
    }
    if not result["same"]:
        advice = f"{toolkit} Use that one." if toolkit else "The differences above may show why."
        raise CheckError("The new wheels have other bytes.", advice, report=result)
    return result
