"""`audit` and `smoke` of an Ascend result, and `audit` of any wheel of the plugin."""

from __future__ import annotations

from collections.abc import Sequence

from packaging.version import Version

from vllm_forge.backends.ascend import schema
from vllm_forge.backends.ascend.checks import audit as ascend_audit
from vllm_forge.backends.ascend.checks.running import AscendChecks
from vllm_forge.backends.ascend.host import hardware
from vllm_forge.backends.ascend.schema import AscendTarget
from vllm_forge.context import Context
from vllm_forge.envs import python
from vllm_forge.errors import RequestError, invalid_choice
from vllm_forge.matrix import catalog
from vllm_forge.smoke import environment
from vllm_forge.wheels import checks
from vllm_forge.wheels.artifact import Artifact
from vllm_forge.wheels.audit import Audit
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.wheel import Wheel


def _said_target(wheel: Wheel) -> AscendTarget:
    known, said = schema.targets(), ascend_audit.device_type(wheel)
    if found := next((target for target in known.values() if target.device_type == said), None):
        return found
    raise RequestError(
        f"{wheel.path.name} names no chip that we know.", f"Pass --target: {', '.join(known)}."
    )


def audit(artifact: Artifact, asked: str | None) -> list[Check]:
    wheel, record = artifact.wheels[-1], artifact.record
    target = schema.targets()[asked] if asked else _said_target(wheel)
    if record and record.plugin and len(artifact.wheels) == 2:
        return ascend_audit.audit(artifact.wheels, target, record, artifact.lock)
    if not record and wheel.package == "vllm" and not wheel.libraries:  # built for no device
        return Audit(wheel).checks()
    stack = {Version(each.stack.plugin): each.stack for each in schema.stacks()}.get(wheel.version)
    wanted = stack.operators.get(target.kernel_folder, ()) if stack else None
    on_ai_cpu = stack.ai_cpu_operators if stack else ()
    return ascend_audit.PluginAudit(wheel, target, wanted, on_ai_cpu).checks()


def smoke(ctx: Context, artifact: Artifact) -> tuple[list[Check], Sequence[str]]:
    """A lone wheel does not run: it needs its vLLM and its lock."""
    if not ((record := artifact.record) and record.plugin and record.arch in catalog.platforms()):
        return [], ()
    target, needs = schema.targets()[record.target], record.requires
    if ctx.settings.emulate:
        raise RequestError(f"--emulate does not apply to {target.name}.", "Leave it out.")
    if ctx.settings.python not in (None, needs.python):
        raise invalid_choice(
            f"Python for {artifact.path.name}", ctx.settings.python, [needs.python]
        )
    environment.check_model(ctx)
    choice = python.choose(ctx, [needs.python])
    platform, device = (
        catalog.platforms()[record.arch].with_lock_for(needs.lock_glibc),
        hardware.device(ctx),
    )
    running = AscendChecks(ctx, target, platform, device, needs.cann or "", record.unresolved)
    with ctx.stage("environment"):
        runs = running.scope.runs("kernels")
        shared = running.prepare(python.provide(ctx, choice), artifact.lock) if runs else None
    with ctx.stage("smoke") as stage:
        tested = running.run(shared, artifact.wheels)
        stage.summary = checks.tally(tested)
    return tested, running.required
