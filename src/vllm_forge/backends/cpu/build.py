"""A CPU build from its environment on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vllm_forge.backends import common, provenance
from vllm_forge.backends.cpu import metadata, recipe
from vllm_forge.backends.cpu.checks import abilities
from vllm_forge.backends.cpu.checks.audit import VARIANTS_FILE, CpuAudit
from vllm_forge.backends.cpu.checks.running import run_checks
from vllm_forge.backends.cpu.compile import (
    arm_libraries,
    bundled_libraries,
    cmake,
    ninja,
    project,
    source_changes,
)
from vllm_forge.backends.cpu.plan import CpuPlan
from vllm_forge.backends.protocol import Build, Sources
from vllm_forge.context import Context
from vllm_forge.envs import python, runtime, toolchain
from vllm_forge.host import resources
from vllm_forge.matrix import catalog
from vllm_forge.smoke import environment, verdicts
from vllm_forge.wheels import assemble, repair, sbom
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.manifest import File, Manifest, Requires, TorchUsed, VariantBuilt
from vllm_forge.wheels.wheel import Wheel

_TCMALLOC = "vllm/libs/libtcmalloc_minimal.so.4"


class CpuBuild(Build):
    def __init__(self, ctx: Context, plan: CpuPlan, sources: Sources) -> None:
        self._ctx, self._plan, self._sources = ctx, plan, sources
        platform = plan.platform
        self._python = python.provide(ctx, plan.interpreter)
        self._toolchain = toolchain.prepare(ctx, platform)
        packages = catalog.conda_lock(platform.toolchains[ctx.host.arch])
        self._licences = bundled_libraries.licences(ctx, packages)
        self._tools = common.build_tools(ctx, self._python)
        self._builder = ninja.prepare(ctx, self._toolchain, self._tools)
        self._python_headers = None
        if ctx.host.arch != platform.arch:
            prefix = python.for_arch(ctx, self._python, platform.arch)
            self._python_headers = prefix / f"include/python{plan.python}"

        self._metadata = metadata.make(ctx, plan, sources["vllm"], self._python)
        self.lock = self._metadata.lock
        self._torch = runtime.torch_for_build(ctx, self._python, platform, self.lock)
        self._shared: environment.CheckEnvironment | None = None
        memory_mib = self._builder.jobs * recipe.load().job_memory_mib + environment.MEMORY_MIB
        self.prepares_checks_meanwhile = (
            plan.scope.runs("kernels")
            and not ctx.settings.model  # which may be of any size
            and resources.free_memory() >= memory_mib * resources.MIB
        )

        self._built: dict[str, Path] = {}
        self._variants: tuple[VariantBuilt, ...] = ()
        self.libraries = arm_libraries.stages(ctx, sources, self._builder, self._built)
        self.environment_summary = (
            f"Python {self._python.version}, GCC {self._toolchain.gcc}, torch {self._torch.version}"
        )
        self.compile_summary = ", ".join(variant.name for variant in plan.variants)

    def prepare_checks(self, ctx: Context) -> None:
        plan, source = self._plan, self._sources["vllm"].path
        self._shared = environment.prepare(
            ctx, plan.platform, plan.scope, self._python, self.lock, source
        )

    def environments(self) -> dict[str, Any]:
        return {
            "target": self._plan.target.name,
            "python": common.describe_python(self._plan.interpreter, self._python),
            "compiler": str(self._toolchain.tool("g++")),
            "torch": {"version": self._torch.version, "flavour": self._torch.flavour},
            "smoke_environment": self._shared and str(self._shared.dependencies.root),
        }

    def _run_cmake(self, plan: CpuPlan, configure_only: bool = False) -> Path:
        source = self._sources["vllm"]
        places = project.Places(
            source.path,
            self._toolchain,
            self._torch.root,
            self._tools,
            self._python_headers,
            self._built,
            self._metadata.extensions,
            self._metadata.defines,
        )
        table = self._metadata.table
        return cmake.wheel(self._ctx, plan, source, table, places, self._builder, configure_only)

    def configure(self) -> Path:
        return self._run_cmake(self._plan, configure_only=True)

    def compile(self) -> list[Path]:
        self._plan, wheel = cmake.with_fallback(self._ctx, self._plan, self._run_cmake)
        self._variants = cmake.variants(self._plan, wheel)
        return [wheel]

    def package(self, compiled: Sequence[Path]) -> list[Path]:
        bundled = bundled_libraries.portable(self._ctx, self._toolchain)
        plan, files = self._plan, self._metadata.files
        parts = repair.before_assembly(self._ctx, compiled[0], plan.platform.tag, bundled, files)
        added = {VARIANTS_FILE: source_changes.variants_json(plan.target, plan.variants)}
        facts = provenance.made_from(self._plan.origin, self._plan.patches)
        facts.append(("compiler", f"GCC {self._toolchain.gcc}"))
        facts += [(f"tuning:{name}", row.sha256) for name, row in plan.tuning.record.added.items()]
        return [provenance.finish(self._ctx, parts, facts, self._bundled, files, added)]

    def _bundled(self, wheel: Wheel) -> list[sbom.Part]:
        linked = (provenance.from_source(dep, self._sources[dep.name]) for dep in self._plan.deps)
        return [*bundled_libraries.described(self._licences, wheel), *linked]

    def audit(self, wheels: Sequence[Wheel]) -> list[Check]:
        plan = self._plan
        stems = [f"vllm/{variant.module}" for variant in plan.variants]
        stems += [each.stem for each in self._metadata.extensions if not each.optional]
        held = {name.partition(".")[0] for name in wheels[0].libraries}
        expected = {
            *(assemble.placed(name, wheels[0].path) for name in self._metadata.files),
            *(f"{stem}.abi3.so" for stem in stems if stem not in held),
            *([] if "tcmalloc" in plan.target.lacks else [_TCMALLOC]),
            *(VARIANTS_FILE, f"vllm-{plan.version}.dist-info/{sbom.FILE}"),
        }
        audit = CpuAudit(wheels[0], plan.target, expected)
        return verdicts.once(self._ctx, wheels, [plan.target, sorted(expected)], audit.checks)

    def smoke(self, wheels: Sequence[Wheel]) -> list[Check]:
        given = self._plan.target, self._plan.scope, self._shared
        chosen = self._ctx.settings.cases, self._ctx.settings.all_tests
        perform = partial(run_checks, self._ctx, *given, wheels[0])
        return verdicts.once(self._ctx, wheels, [given, chosen], perform)

    def manifest(self, wheels: Sequence[Wheel], checks: Sequence[Check]) -> Manifest:
        ctx, plan = self._ctx, self._plan
        compiler = catalog.lock_file(f"{plan.platform.toolchains[ctx.host.arch]}.toml")
        series = {"vllm": plan.patches}
        return Manifest(
            target=plan.target.name,
            arch=plan.platform.arch,
            vllm=plan.release.version,
            version=plan.version,
            variants=tuple(
                built.model_copy(update={"abilities": abilities.of(wheels[0], variant)})
                for built, variant in zip(self._variants, plan.variants, strict=True)
            ),
            onednn=plan.onednn,
            tuning=plan.tuning.record,
            left_out=plan.left_out,
            links=self._metadata.links,
            requires=Requires(
                cpu_flags=plan.variants[0].cpu_flags,
                glibc=plan.platform.glibc,
                lock_glibc=plan.platform.lock_glibc,
                python=plan.python,
                cxx_compiler=True,
            ),
            inputs=provenance.inputs(plan.origin, recipe.FOLDER) | {"toolchain": File.of(compiler)},
            toolchain=common.tool_versions(self._python) | self._toolchain.versions,
            torch=TorchUsed(version=self._torch.version, flavour=self._torch.flavour),
            checks=tuple(checks),
            **provenance.recorded(ctx, plan.origin, series, plan.deps, wheels, self.lock),
        )
