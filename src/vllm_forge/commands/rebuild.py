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
_RELEASE = re.compile(r"vllm(_ascend)?-\d[\w.]*\.tar\.gz")
_PROJECTS = {
    "vllm": ("source", "patch", "pr"),
    "vllm-ascend": ("plugin", "plugin_patch", "plugin_pr"),
}


def _source(ctx: Context, record: Manifest, project: str, asked: dict[str, Any]) -> Iterator[str]:
    """Add it to `asked` if it is no release. Yields what is lacking."""
    option = _PROJECTS[project][0]
    file, text = record.inputs.get(option), getattr(ctx.settings, option) or asked.get(option)
    if not file or (_RELEASE.fullmatch(file.file) and not getattr(ctx.settings, option)):
        return
    asked[option] = text
    is_source = text and not re.fullmatch(r"[0-9][\w.]*", text)  # --plugin also takes a version
    if not (
        text and is_source and origin.own(ctx, project, text, flag(option)).sha256 == file.sha256
    ):
        state = record.git if project == "vllm" else record.plugin and record.plugin.git
        commit = f", at commit {state.commit}" if state else ""
        yield f"{flag(option)}: {file.file}{commit} (sha256 {file.sha256})"


def _patches(ctx: Context, record: Manifest, project: str, asked: dict[str, Any]) -> Iterator[str]:
    """As `_source`. They keep the order that they had."""
    _, option, pulls = _PROJECTS[project]
    paths = options.patch_files(getattr(ctx.settings, option))
    given = {patches.read(path, "user").sha256: path for path in paths}
    asked[option], asked[pulls] = [], []
    for each in record.patches:
        if (each.origin, each.project) != ("user", project):
            continue
        if each.sha256 in given:
            asked[option].append(given[each.sha256])
        elif each.commit:
            asked[pulls].append(f"{each.pull_request}@{each.commit}")
        else:
            yield f"{flag(option)}: {each.name} (sha256 of its changes {each.sha256})"


def _lacking(ctx: Context, record: Manifest, asked: dict[str, Any]) -> Iterator[str]:
    for project in _PROJECTS:
        yield from _source(ctx, record, project, asked)
        yield from _patches(ctx, record, project, asked)
    supplied = {text.partition("=")[0] for text in ctx.settings.dep}
    for dep in record.deps:
        if not (dep.commit or record.plugin or dep.name in supplied):
            yield f"--dep: {dep.name} (sha256 {dep.sha256})"


def _settings(ctx: Context, artifact: Artifact, record: Manifest, cache: Path) -> Settings:
    """Of the user's own options, only those of `rebuild` count."""
    asked, labels = backends.for_result(record).options_of(record)
    asked |= {"target": record.target, "vllm": record.vllm, "python": record.requires.python}
    if Version(record.vllm).is_devrelease and re.match(r"g[0-9a-f]{7}", "".join(labels[:1])):
        asked["vllm"] = f"{record.vllm}+{labels.pop(0)}"
        asked["source"] = record.git and f"{ctx.settings.vllm_repository}@{record.git.commit}"
    if not re.fullmatch(r"(p[0-9a-f]{8})?", label := ".".join(labels)):
        asked["local_version"] = label
    asked["build_number"] = record.build_number
    if added := record.own_packages:
        asked["with_"] = [*added.requirements, *map(str, artifact.private_wheels)]
        (file := cache / "constraints.txt").write_text("\n".join(added.constraints), "utf-8")
        asked["constraint"] = [str(file)]
    if record.torch.flavour == "cuda":
        asked["torch_index"] = "none"
    if lacking := list(_lacking(ctx, record, asked)):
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
