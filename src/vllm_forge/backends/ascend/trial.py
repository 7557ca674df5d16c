"""One Ascend stack's running checks on this host, for `build` and `smoke` alike."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_forge.context import Context
from vllm_forge.envs.python import Python
from vllm_forge.matrix.schema import AscendTarget, Target
from vllm_forge.smoke import ascend, bench, levels, verdicts
from vllm_forge.smoke.bench import Bench
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.wheel import Wheel


class Trial:
    def __init__(
        self,
        ctx: Context,
        target: AscendTarget,
        machine: Target,
        device: ascend.Device,
        cann: str,
        unresolved: Sequence[str] = (),
    ) -> None:
        """`unresolved` is known only once the lock is."""
        self._ctx, self._target, self._machine, self._device = ctx, target, machine, device
        lacking = f"the lock lacks {', '.join(unresolved)}" if unresolved else None
        self._reach = ascend.reach(ctx, machine, device.obstacle(target, cann), lacking)
        self.scope = self._reach.scope
        self.required = ascend.required(ctx, target, device)

    def refuse_if_out_of_reach(self) -> None:
        levels.refuse_if_out_of_reach(self.scope, self.required)

    def prepare(self, python: Python, lock: str) -> Bench | None:
        return bench.prepare(self._ctx, self._machine, self.scope, python, lock)

    def run(self, ready: Bench | None, wheels: Sequence[Wheel]) -> list[Check]:
        return ascend.smoke(self._ctx, self._target, self._device, self._reach, ready, wheels)

    def run_once(self, ready: Bench | None, wheels: Sequence[Wheel]) -> list[Check]:
        inputs = [self._target.name, self._device, self._reach, ready, self._ctx.host.cpu]
        return verdicts.once(self._ctx, wheels, inputs, lambda: self.run(ready, wheels))
