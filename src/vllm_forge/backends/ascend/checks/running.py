"""The running checks of an Ascend stack: the platform anywhere, and the rest on an NPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from vllm_forge.backends.ascend.host import cann
from vllm_forge.backends.ascend.host.hardware import Device
from vllm_forge.backends.ascend.schema import AscendTarget
from vllm_forge.context import Context
from vllm_forge.envs import emulator
from vllm_forge.envs.python import Python
from vllm_forge.errors import RequestError
from vllm_forge.matrix.schema import Platform
from vllm_forge.settings import Level
from vllm_forge.smoke import environment, levels, sandbox, server, verdicts
from vllm_forge.smoke.environment import TORCH_ALONE, CheckEnvironment
from vllm_forge.smoke.levels import Scope
from vllm_forge.wheels import checks
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.wheel import Wheel

PLATFORM, OPERATOR, GENERATE = "kernels.platform", "kernels.operator", "generate.npu"
_SCRIPTS = Path(__file__).with_name("scripts")
_ENGINE = {"dtype": "float16", "max_model_len": 256, "gpu_memory_utilization": 0.5}
"""float16 is the one dtype that every chip has."""
_USERS_OWN = ("ASCEND_RT_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
"""They choose the card, and find the driver's libraries in a container."""
TOLERANCE = 0.1
"""How far float16 may move a log probability from transformers' float32."""


class AscendChecks:
    """One stack's running checks on this host, for `build` and `smoke` alike."""

    def __init__(
        self,
        ctx: Context,
        target: AscendTarget,
        platform: Platform,
        device: Device,
        wanted_cann: str,
        unresolved: Sequence[str] = (),
    ) -> None:
        """`unresolved` is known only once the lock is."""
        self._ctx, self._target, self._platform, self._device = ctx, target, platform, device
        on_device = [OPERATOR, GENERATE, "serve.*"] if device.chips else []
        self.required = [*target.required_checks, *on_device] if ctx.settings.require_smoke else []
        asked, host, cpu = ctx.settings.smoke or "serve", ctx.host, None
        if asked in levels.ON_REQUEST:
            raise RequestError(f"There are no `{asked}` checks on Ascend.", "Use --smoke serve.")
        no_device = device.obstacle(target, wanted_cann)
        blocked: dict[Level, str] = {}
        if asked == "audit":
            blocked["kernels"] = "--smoke audit stops before it"
        elif host.arch != platform.arch:
            no_device = f"this host is {host.arch}, not {platform.arch}"
            if emulator.is_available(ctx, platform):
                cpu = platform.emulation.default_cpu
            else:
                blocked["kernels"] = no_device
        elif Version(host.glibc or "0") < Version(platform.lock_glibc):
            blocked["kernels"] = f"it needs glibc {platform.lock_glibc}; this host has {host.glibc}"
        self._no_operator = blocked.get("kernels") or no_device
        lacking = f"the lock lacks {', '.join(unresolved)}" if unresolved else None
        stopped = "--smoke kernels stops before it" if asked == "kernels" else None
        if reason := self._no_operator or lacking or stopped:
            blocked["generate"] = reason
        if reason := reason or (
            "--smoke generate stops before it" if asked == "generate" else None
        ):
            blocked["serve"] = reason
        self.scope = Scope(asked, blocked, cpu)

    def prepare(self, interpreter: Python, lock: str) -> CheckEnvironment | None:
        return environment.prepare(
            self._ctx, self._platform, self.scope, interpreter, lock, our_compiler=False
        )

    def run_once(self, shared: CheckEnvironment | None, wheels: Sequence[Wheel]) -> list[Check]:
        inputs = [self._target, self._device, self.scope, self._no_operator, shared]
        return verdicts.once(self._ctx, wheels, inputs, lambda: self.run(shared, wheels))

    def run(self, shared: CheckEnvironment | None, wheels: Sequence[Wheel]) -> list[Check]:
        ctx, scope, device = self._ctx, self.scope, self._device
        if shared is None:
            return levels.not_run(
                [PLATFORM, OPERATOR, GENERATE, *levels.SERVE], scope.blocked["kernels"]
            )
        with sandbox.install(ctx, shared, wheels) as box:
            ctx.reporter.note("checking kernels")
            done = box.run_checks(
                _SCRIPTS / "check_platform.py", {"platform": PLATFORM}, TORCH_ALONE
            )
            done = levels.ran_on(done, scope.emulated_cpu, ctx.host.cpu)
            if why := "an earlier check failed" if checks.failed(done) else self._no_operator:
                return done + levels.not_run([OPERATOR, GENERATE, *levels.SERVE], why)
            assert device.cann is not None
            users = {name: os.environ[name] for name in _USERS_OWN if name in os.environ}
            env, own = cann.environment(device.cann, box.env | users), self._target.operator
            later = box.run_checks(
                _SCRIPTS / "check_operator.py", {"operator": OPERATOR}, env, own=own
            )
            if (
                why := f"{OPERATOR} failed"
                if checks.failed(later)
                else scope.blocked.get("generate")
            ):
                later += levels.not_run([GENERATE], why)
            else:
                ctx.reporter.note("checking generate")
                later += box.check_generation(GENERATE, env, engine=_ENGINE, tolerance=TOLERANCE)
            if (
                why := "an earlier check failed"
                if checks.failed(later)
                else scope.blocked.get("serve")
            ):
                later += levels.not_run(levels.SERVE, why)
            else:
                ctx.reporter.note("checking serve")
                later += server.Server(box, False, env, _ENGINE).check(TOLERANCE)
        return done + levels.ran_on(later, None, f"Ascend {device.chips[0].name}")
