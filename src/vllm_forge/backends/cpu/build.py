"""A CPU build from its environment on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_forge.backends import common, provenance
from vllm_forge.backends.cpu import (
    abilities,
    additions,
    compile,
    deps,
    libraries,
    metadata,
    ninja,
    project,
    recipe,
    tuning,
)
from vllm_forge.backends.cpu.audit import VARIANTS_FILE, CpuAudit
from vllm_forge.backends.cpu.checks import run_checks
from vllm_forge.backends.cpu.failures import TuningDoesNotCompile
from vllm_forge.backends.cpu.inputs import BuildInputs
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
    def __init__(self, ctx: Context, inputs: BuildInputs, sources: Sources) -> None:
        self._ctx, self._inputs, self._sources = ctx, inputs, sources
        plan, platform = inputs.plan, inputs.plan.platform
        self._python = python.provide(ctx, inputs.python)
        self._toolchain = toolchain.prepare(ctx, platform)
        packages = catalog.conda_lock(platform.toolchains[ctx.host.arch])
        self._licences = libraries.licences(ctx, packages)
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
            inputs.scope.runs("kernels")
            and not ctx.settings.model  # which may be of any size
            and resources.free_memory() >= memory_mib * resources.MIB
        )

        self._built: dict[str, Path] = {}
        self._variants: tuple[VariantBuilt, ...] = ()
        self.libraries = deps.stages(ctx, sources, self._builder, self._built)
        self.environment_summary = (
            f"Python {self._python.version}, GCC {self._toolchain.gcc}, torch {self._torch.version}"
        )
        self.compile_summary = ", ".join(variant.name for variant in plan.variants)

    def prepare_checks(self, ctx: Context) -> None:
        inputs, source = self._inputs, self._sources["vllm"].path
        self._shared = environment.prepare(
            ctx, inputs.plan.platform, inputs.scope, self._python, self.lock, source
        )

    def environments(self) -> dict[str, Any]:
        return {
            "target": self._inputs.plan.target.name,
            "python": common.describe_python(self._inputs.python, self._python),
            "compiler": str(self._toolchain.tool("g++")),
            "torch": {"version": self._torch.version, "flavour": self._torch.flavour},
            "smoke_environment": self._shared and str(self._shared.dependencies.root),
        }

    def _run_cmake(self, configure_only: bool = False) -> Path:
        plan, source = self._inputs.plan, self._sources["vllm"]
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
        return compile.wheel(self._ctx, plan, source, table, places, self._builder, configure_only)

    def configure(self) -> Path:
        return self._run_cmake(configure_only=True)

    def compile(self) -> list[Path]:
        plan = self._inputs.plan
        try:
            wheel = self._run_cmake()
        except TuningDoesNotCompile as error:
            tuning.announce(self._ctx, error.left_out)
            self._ctx.log.mark_recovered()
            fewer = plan.with_tuning(plan.tuning.without(error.left_out))
            self._inputs = replace(self._inputs, plan=fewer)
            return self.compile()
        self._variants = compile.variants(plan, wheel)
        return [wheel]

    def package(self, compiled: Sequence[Path]) -> list[Path]:
        bundled = libraries.portable(self._ctx, self._toolchain)
        plan, files = self._inputs.plan, self._metadata.files
        parts = repair.before_assembly(self._ctx, compiled[0], plan.platform.tag, bundled, files)
        added = {VARIANTS_FILE: additions.variants_json(plan.target, plan.variants)}
        facts = provenance.made_from(self._inputs.origin, self._inputs.patches)
        facts.append(("compiler", f"GCC {self._toolchain.gcc}"))
        facts += [(f"tuning:{name}", row.sha256) for name, row in plan.tuning.record.added.items()]
        return [provenance.finish(self._ctx, parts, facts, self._bundled, files, added)]

    def _bundled(self, wheel: Wheel) -> list[sbom.Part]:
        linked = (provenance.from_source(dep, self._sources[dep.name]) for dep in self._inputs.deps)
        return [*libraries.described(self._licences, wheel), *linked]

    def audit(self, wheels: Sequence[Wheel]) -> list[Check]:
        plan = self._inputs.plan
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
        given = self._inputs.plan.target, self._inputs.scope, self._shared
        chosen = self._ctx.settings.cases, self._ctx.settings.all_tests
        perform = partial(run_checks, self._ctx, *given, wheels[0])
        return verdicts.once(self._ctx, wheels, [given, chosen], perform)

    def manifest(self, wheels: Sequence[Wheel], checks: Sequence[Check]) -> Manifest:
        ctx, inputs, plan = self._ctx, self._inputs, self._inputs.plan
        compiler = catalog.lock_file(f"{plan.platform.toolchains[ctx.host.arch]}.toml")
        series = {"vllm": inputs.patches}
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
            inputs=provenance.inputs(inputs.origin, recipe.FOLDER)
            | {"toolchain": File.of(compiler)},
            toolchain=common.tool_versions(self._python) | self._toolchain.versions,
            torch=TorchUsed(version=self._torch.version, flavour=self._torch.flavour),
            checks=tuple(checks),
            **provenance.recorded(ctx, inputs.origin, series, inputs.deps, wheels, self.lock),
        )
