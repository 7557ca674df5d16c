"""The CPU back end's answers to shared code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from packaging.version import Version

from vllm_forge import process
from vllm_forge.backends.cpu import host, new_release, recipe, release, request, schema, shipment
from vllm_forge.backends.cpu.checks import artifact
from vllm_forge.backends.cpu.compile import tuning
from vllm_forge.backends.cpu.job import CpuJob
from vllm_forge.backends.protocol import Backend, Job, Rows
from vllm_forge.context import Context, Failure
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import HostError
from vllm_forge.models.placement import Placement
from vllm_forge.settings import Level
from vllm_forge.smoke import levels
from vllm_forge.wheels.manifest import Manifest
from vllm_forge.wheels.wheel import Wheel

_LOAD = "from vllm import _cpu_variant; _cpu_variant.load()"


class CpuBackend(Backend):
    name = "cpu"
    targets = staticmethod(schema.targets)
    list_release = staticmethod(new_release.lock)
    shipment = staticmethod(shipment.gather)
    audit = staticmethod(artifact.audit)
    smoke = staticmethod(artifact.smoke)
    examine_host = staticmethod(host.examine)
    check_hardware = staticmethod(host.check_hardware)
    machine = staticmethod(host.machine)

    def releases(self, target: str) -> list[str]:
        return [each.version for each in schema.releases(schema.targets()[target])]

    def describe(self, ctx: Context, target: str) -> dict[str, Any]:
        own = schema.targets()[target]
        return {
            "platform_tag": own.platform.tag,
            "pythons": schema.releases(own)[-1].pythons,
            "isa": own.isa_choices,
            "onednn": ["auto", *own.onednn],
            "variants": [
                variant.model_dump(include={"name", "aliases", "runs_on", "cpu_flags"})
                | {"runs_here": ctx.host.arch in own.arches and not variant.lacking(ctx.host.flags)}
                for variant in own.variants
            ],
        }

    def target_rows(self, described: dict[str, Any]) -> Rows:
        yield "tag", described["platform_tag"]
        for option, key in (
            ("vllm", "releases"),
            ("python", "pythons"),
            ("onednn",) * 2,
            ("isa",) * 2,
        ):
            yield f"--{option}", ", ".join(described[key])
        for variant in described["variants"]:
            here = " (runs here)" if variant["runs_here"] else ""
            yield "", f"{variant['name']:<17} {variant['runs_on']}{here}"

    def release_job(self, target: str, options: Mapping[str, str]) -> dict[str, Any]:
        own = schema.targets()[target]
        baseline = own.variants[0].name if options["isa"] == "all" else options["isa"]
        later = {"models": "models.{baseline}.*", "upstream": "upstream.{baseline}.sample"}
        asked = cast(Level | None, options.get("smoke"))
        wanted = [later[level] for level in levels.ON_REQUEST if levels.reaches(asked, level)]
        required = [each.format(baseline=baseline) for each in (*own.required_checks, *wanted)]
        return {"task": "build", "required_checks": required}

    def oldest_backtested(self) -> Version:
        return Version(recipe.load().oldest_release)

    def backtest_job(self, ctx: Context) -> tuple[Job, str]:
        """With every library that the target can have, and none that has to be cloned."""
        target = schema.targets()[ctx.settings.target or ""]
        isa = ctx.settings.isa or (
            target.variants[-1].name if target.one_variant_a_wheel else "all"
        )
        chosen = ctx.settings.model_copy(update={"isa": isa, "onednn": target.onednn[-1]})
        known = release.known_before(Version(chosen.vllm or ""), target)
        asked = replace(request.from_settings(chosen, ctx.host), release=known)
        return CpuJob(ctx, asked), known.version

    def job(self, ctx: Context) -> CpuJob:
        return CpuJob(ctx, request.from_settings(ctx.settings, ctx.host))

    def options_of(self, record: Manifest) -> tuple[dict[str, object], list[str]]:
        subindex = self.index_name(record).removesuffix(f"-{tuning.STOCK}").removesuffix("-nodnnl")
        is_stock = self.index_name(record).endswith(tuning.STOCK)
        ours = 1 + (subindex != "all") + (record.onednn == "none") + is_stock
        options: dict[str, object] = {"isa": subindex, "onednn": record.onednn}
        labels = (Version(record.version).local or "").split(".")[ours:]
        return options | {
            "tuning": "off" if is_stock else "auto",
            "glibc": record.requires.lock_glibc,
        }, labels

    def develop(self, ctx: Context) -> dict[str, Any]:
        from vllm_forge.backends.cpu.develop import task

        return task.develop(ctx)

    def plan_rows(self, plan: dict[str, Any]) -> Rows:
        yield "variants", ", ".join(plan["variants"])
        yield "onednn", plan["onednn"]
        yield "tuning", ", ".join(plan["tuning"]) or "off"

    def recognises(self, wheel: Wheel) -> bool:
        return wheel.package == "vllm"

    def check_installed(self, ctx: Context, venv: Venv) -> None:
        failure = Failure(HostError, "The kernels do not load here.", "Run `doctor`.")
        ctx.run([venv.python, "-I", "-c", _LOAD], failure, env=process.environment())

    def server_environment(
        self, ctx: Context, venv: Venv, placed: Placement | None, env: dict[str, str]
    ) -> dict[str, str]:
        return host.server_environment(ctx, venv, placed, env)

    def index_name(self, record: Manifest) -> str:
        single = len(record.variants) == 1 or schema.targets()[record.target].one_variant_a_wheel
        name = record.variants[0].name if single else "all"
        name += "-nodnnl" if record.onednn == "none" else ""
        # In one index, an installer would take the stock wheel for the later one.
        is_stock = record.tuning is not None and not (record.tuning.added or record.tuning.left_out)
        return name + (f"-{tuning.STOCK}" if is_stock else "")

    def runs_on(self, record: Manifest) -> list[str]:
        known = {each.name: each.runs_on for each in schema.targets()[record.target].all_variants}
        return [f"{v.name}: {known.get(v.name) or ', '.join(v.cpu_flags)}" for v in record.variants]


BACKEND = CpuBackend()
