"""Judge a wheel by its checks, and remember a good verdict for the next build of the same bytes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from pydantic import TypeAdapter

from vllm_forge.context import Context
from vllm_forge.errors import CheckError
from vllm_forge.matrix.schema import Target
from vllm_forge.smoke import run
from vllm_forge.smoke.bench import Bench
from vllm_forge.smoke.levels import Scope
from vllm_forge.store.digest import file_sha256, tree_sha256
from vllm_forge.wheels import audit, checks
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.wheel import Wheel

_CHECKS = TypeAdapter(list[Check])


def judge(done: Sequence[Check], required: Sequence[str] = ()) -> None:
    """Raise for a failed check, or for a required one that has not passed."""
    if bad := checks.failed(done):
        message, advice = "The wheel failed its checks.", "Do not use it until that is corrected."
    elif bad := checks.unmet(done, required):
        message = "--require-smoke needs checks that did not run."
        advice = "Run `smoke PATH --require-smoke` on a machine that can run them."
    else:
        return
    lines = "".join(f"\n{check.name}: {check.reason}" for check in bad)
    raise CheckError(message + lines, advice, report={"checks": _CHECKS.dump_python(list(done))})


def once(
    ctx: Context, wheels: Sequence[Wheel], inputs: object, perform: Callable[[], list[Check]]
) -> list[Check]:
    """A failure is not remembered: its log should be fresh, and it may not recur."""
    checking_code = [tree_sha256(Path(module.__file__ or "").parent) for module in (audit, run)]
    key = [{w.path.name: file_sha256(w.path) for w in wheels}, checking_code, inputs]
    if found := ctx.store.find("verdicts", key):
        return _CHECKS.validate_json((found / "checks.json").read_bytes())
    ctx.store.stop_trusting()
    done = perform()
    if not checks.failed(done):
        text = _CHECKS.dump_json(done)
        ctx.store.entry("verdicts", key, lambda out: (out / "checks.json").write_bytes(text))
    return done


def audit_once(ctx: Context, target: Target, wheel: Wheel, files: Collection[str]) -> list[Check]:
    inputs = [target.model_dump(), sorted(files)]
    return once(ctx, [wheel], inputs, lambda: audit.audit(wheel, target, files))


def smoke_once(
    ctx: Context, target: Target, scope: Scope, bench: Bench | None, wheel: Wheel
) -> list[Check]:
    host = ctx.host
    inputs = [target.model_dump(), scope, bench, host.cpu, sorted(host.flags), host.glibc]
    return once(ctx, [wheel], inputs, lambda: run.smoke(ctx, target, scope, bench, wheel))
