"""The `models` level: tiny checkpoints of many kinds, held against what the wheel claims to run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from vllm_forge.backends.cpu.checks import abilities
from vllm_forge.backends.cpu.schema import Variant
from vllm_forge.context import Context
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile
from vllm_forge.smoke import levels
from vllm_forge.smoke.environment import SCRIPTS
from vllm_forge.smoke.sandbox import TIMEOUT, Sandbox, fork_count
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.manifest import Ability, Dtype
from vllm_forge.wheels.wheel import Wheel

_ROUTED_OUTLIERS = 0.25


class Checkpoint(Data):
    base: str | None = None
    architecture: str
    config: dict[str, Any] = {}


class Case(Data):
    ability: str
    checkpoint: str | None = None
    task: str = "text"
    format: str | None = None
    dtypes: tuple[Dtype, ...] = abilities.DTYPES
    engine: dict[str, Any] = {}
    routed: bool = False
    noise: float = 0


class Cases(DataFile):
    """models.toml, which explains the fields."""

    tolerance: dict[Dtype, float]
    emulated: tuple[str, ...]
    engine: dict[str, Any]
    checkpoints: dict[str, Checkpoint]
    cases: dict[str, Case]

    @property
    def runs(self) -> dict[str, tuple[str, Dtype]]:
        """Each case in each of its dtypes, by the last part of its check's name."""
        return {f"{n}-{d}": (n, d) for n, case in self.cases.items() for d in case.dtypes}

    def matching(self, pattern: str) -> Iterator[str]:
        for run, (case, _) in self.runs.items():
            if fnmatchcase(run, pattern) or fnmatchcase(case, pattern):
                yield run

    def _config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        base = self._config(self.checkpoints[checkpoint.base]) if checkpoint.base else {}
        return base | checkpoint.config

    def describe(self, run: str, can: Mapping[str, Ability], flags: Collection[str]) -> Any:
        """What the script needs for one run. `flags` are those of the CPU."""
        name, dtype = self.runs[run]
        case = self.cases[name]
        checkpoint, ability = self.checkpoints[case.checkpoint or name], can[case.ability]
        return case.model_dump(include={"task", "format"}) | {
            "name": run,
            "architecture": checkpoint.architecture,
            "config": self._config(checkpoint),
            "engine": self.engine | case.engine | {"dtype": dtype},
            "runs": dtype in ability.dtypes and all(flag in flags for flag in ability.cpu_flags),
            "tolerance": round(self.tolerance[dtype] + case.noise, 6),
            "outliers": _ROUTED_OUTLIERS if case.routed and dtype != "float32" else 0,
        }


@cache
def cases() -> Cases:
    return catalog.read(abilities.FOLDER / "models.toml", Cases)


def names(variant: Variant) -> dict[str, str]:
    return {run: f"models.{variant.name}.{run}" for run in cases().runs}


def chosen(ctx: Context, emulated: bool) -> list[str]:
    patterns = ctx.settings.case_patterns or (cases().emulated if emulated else ["*"])
    wanted = {run for pattern in patterns for run in cases().matching(pattern)}
    return [run for run in cases().runs if run in wanted]


def check(box: Sandbox, wheel: Wheel, variant: Variant, small_shared_memory: bool) -> list[Check]:
    ctx, every, can = box.ctx, names(variant), abilities.of(wheel, variant)
    flags = () if box.shared.emulator else ctx.host.flags
    described = [
        cases().describe(run, can, flags) for run in chosen(ctx, bool(box.shared.emulator))
    ]
    why = "--cases leaves it out" if ctx.settings.cases else "under QEMU, only --cases runs it"
    done = {check.name: check for check in levels.not_run(list(every.values()), why)}
    for case in list(described):
        if small_shared_memory and case["engine"].get("tensor_parallel_size"):
            described.remove(case)
            name = every[case["name"]]
            done[name] = Check(name=name, status="not_run", reason="/dev/shm is too small")
    if described:
        ran = box.run_checks(
            SCRIPTS / "check_models.py",
            {case["name"]: every[case["name"]] for case in described},
            timeout=TIMEOUT * len(described),
            cases=described,
            workers=fork_count(),
            seconds=TIMEOUT,
        )
        done |= {check.name: check for check in ran}
    return list(done.values())
