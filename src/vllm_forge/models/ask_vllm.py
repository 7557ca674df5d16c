"""Ask the installed vLLM for a model's shapes, and whether it accepts the model and the options."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_forge import process
from vllm_forge.context import Context, explain
from vllm_forge.installing.installation import Installation
from vllm_forge.models.checkpoint import Checkpoint
from vllm_forge.models.hubs import Place
from vllm_forge.models.model import Layout

_SCRIPT = Path(__file__).with_name("scripts") / "describe_model.py"
_SECONDS = 600
_ANSWER = "answer.json"


@dataclass(frozen=True)
class Answer:
    layout: Layout | None = None
    unknown: str | None = None
    """Why there is no layout."""
    refusal: str | None = None
    """Why vLLM would not start."""
    missing: Sequence[str] = ()
    """The parameters that the checkpoint has no values for."""


class _NotKept(Exception):
    """An answer that may be another next time, as after a network fault."""


def _read(folder: Path) -> Answer:
    found = json.loads((folder / _ANSWER).read_bytes())
    layout = Layout(**found["layout"]) if "layout" in found else None
    refusal = found.get("refusal")
    if "remote_code" in str(refusal):  # the script runs none, so it cannot say what that code does
        refusal = None
    return Answer(layout, found.get("unknown"), refusal, found.get("missing", ()))


def _state(path: Path) -> list[object]:
    with suppress(OSError, ValueError):
        return [path.name, path.stat().st_size, path.stat().st_mtime_ns]
    return []


@dataclass(frozen=True)
class Vllm:
    installed: Installation
    env: Mapping[str, str]
    words: Sequence[str]
    """Options of `vllm serve`."""
    obstacle: str | None = None
    """Why it cannot run on this host."""
    ran: Callable[[process.Argv, int], bool] | None = None
    """Runs a script within some seconds where vLLM is already imported, and says if that worked."""


def ask(ctx: Context, vllm: Vllm, place: Place, stored: Checkpoint, dtype: str) -> Answer:
    """A whole answer is kept in the cache."""
    installed, env, words = vllm.installed, vllm.env, [*vllm.words, f"--dtype={dtype}"]
    tensors = {name: [each.dtype, each.shape] for name, each in stored.tensors.items()}
    files = [] if tensors else stored.files
    held = json.dumps({"tensors": tensors, "files": list(map(str, files))}, sort_keys=True)

    def make(folder: Path) -> None:
        ctx.reporter.note("asking vLLM for the model's shapes")
        (folder / _ANSWER).write_text(held, encoding="utf-8")
        script: process.Argv = [_SCRIPT, folder / _ANSWER, place.without_weights, *words]
        if not (vllm.ran and vllm.ran(script, _SECONDS)):
            nowhere = process.Log(Path(os.devnull))  # `words` may hold a key
            argv = [installed.venv.python, *script]
            if not (child := process.run(argv, nowhere, env=env, timeout=_SECONDS)).ok:
                raise _NotKept(Answer(unknown=explain(child)))
        if (answer := _read(folder)).refusal or not answer.layout:
            raise _NotKept(answer)

    if vllm.obstacle or not installed.venv.python.exists():
        return Answer(unknown=vllm.obstacle or f"{installed.venv.python} is missing")
    site, folder = installed.venv.site_packages, place.config.parent
    # On a hub, the name of the config's folder is the commit.
    model = sorted(map(_state, folder.glob("**/*.json"))) if place.hub != "huggingface" else []
    packages = sorted(_state(record) for record in site.glob("*.dist-info"))
    variables = {k: v for k, v in env.items() if k.startswith(("VLLM_", "FORGE_CPU"))}
    named = [held, *map(_state, [*files, *(Path(word.rpartition("=")[2]) for word in words)])]
    inputs = [site, packages, folder, model, list(words), named, variables, sorted(ctx.host.flags)]
    try:
        return _read(ctx.store.entry("models", inputs, make))
    except _NotKept as outcome:
        answer: Answer = outcome.args[0]
        return answer
