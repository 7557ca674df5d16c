"""`audit` and `smoke` of an Ascend result, and `audit` of any wheel of the plugin."""

from __future__ import annotations

from typing import Any

from packaging.version import Version

from vllm_forge.backends.ascend import audit as ascend_audit
from vllm_forge.backends.ascend.trial import Trial
from vllm_forge.commands.subject import Subject
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.matrix import catalog, options
from vllm_forge.matrix.schema import AscendTarget
from vllm_forge.smoke import ascend, bench
from vllm_forge.wheels import checks
from vllm_forge.wheels.checks import Check


def _target(subject: Subject, asked: str | None = None) -> AscendTarget:
    """The chip that it is offered for; for a lone wheel without --target, the one that it says."""
    known = catalog.ascend_targets()
    if name := asked if asked in known else subject.record and subject.record.target:
        if name not in known or (subject.record and not subject.record.plugin):
            raise RequestError(f"{subject.path} is a result for {name}.", "Upgrade vllm-forge.")
        return known[name]
    said = ascend_audit.device_type(subject.wheels[0])
    if found := next((target for target in known.values() if target.device_type == said), None):
        return found
    raise RequestError(
        f"{subject.path.name} names no chip that we know.", f"Pass --target: {', '.join(known)}."
    )


def _audit(ctx: Context, subject: Subject, target: AscendTarget) -> list[Check]:
    with ctx.stage("audit") as stage:
        if subject.record:
            done = ascend_audit.audit(subject.wheels, target, subject.record, subject.lock)
        else:
            wheel = subject.wheels[0]
            listed = {Version(each.stack.plugin): each.stack for each in catalog.stacks()}
            stack = listed.get(wheel.version)
            wanted = stack.operators.get(target.kernel_folder, ()) if stack else None
            on_ai_cpu = stack.ai_cpu_operators if stack else ()
            done = ascend_audit.PluginAudit(wheel, target, wanted, on_ai_cpu).checks()
        stage.summary = checks.tally(done)
    return done


def audit(ctx: Context, subject: Subject) -> dict[str, Any]:
    return subject.report(_audit(ctx, subject, _target(subject, ctx.settings.target)), [])


def smoke(ctx: Context, subject: Subject) -> dict[str, Any]:
    if (record := subject.record) is None:
        raise RequestError(
            f"{subject.path.name} runs only with its vLLM and its lock.",
            "Name the result folder, or use `audit`.",
        )
    target, needs = _target(subject), record.requires
    options.refuse(ctx.settings, target.name, "emulate")
    if ctx.settings.python not in (None, needs.python):
        raise invalid_choice(f"Python for {subject.path.name}", ctx.settings.python, [needs.python])
    bench.check_model(ctx)
    choice = python.choose(ctx, [needs.python])
    machine, device = catalog.machine(record.arch, needs.lock_glibc), ascend.device(ctx)
    trial = Trial(ctx, target, machine, device, needs.cann or "", record.unresolved)
    done = _audit(ctx, subject, target)
    with ctx.stage("environment"):
        runs = trial.scope.runs("kernels")
        ready = trial.prepare(python.provide(ctx, choice), subject.lock) if runs else None
    with ctx.stage("smoke") as stage:
        tested = trial.run(ready, subject.wheels)
        stage.summary = checks.tally(tested)
    return subject.report(subject.remember(ctx, done + tested), trial.required)
