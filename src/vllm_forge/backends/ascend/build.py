"""An Ascend build from its environment on."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_forge.backends import common, provenance, upstream
from vllm_forge.backends.ascend import lock, recipe
from vllm_forge.backends.ascend.checks import audit
from vllm_forge.backends.ascend.checks.running import AscendChecks
from vllm_forge.backends.ascend.compile import empty, kernels
from vllm_forge.backends.ascend.host.cann import Cann
from vllm_forge.backends.ascend.host.hardware import Device
from vllm_forge.backends.ascend.plan import AscendPlan
from vllm_forge.backends.ascend.releases import claims, plugin
from vllm_forge.backends.protocol import Build, Sources
from vllm_forge.context import Context
from vllm_forge.envs import ccache, python, runtime, uv
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.errors import HostError, RequestError
from vllm_forge.matrix.schema import RequirementRules
from vllm_forge.smoke import levels, verdicts
from vllm_forge.wheels import assemble, policy, repair
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.manifest import File, Manifest, PluginBuilt, Requires, TorchUsed
from vllm_forge.wheels.wheel import Wheel

PUBLISHED = "its published wheel"


class AscendBuild(Build):
    def __init__(self, ctx: Context, plan: AscendPlan, sources: Sources, device: Device) -> None:
        self._ctx, self._plan, self._sources = ctx, plan, sources
        stack, target = plan.plugin.stack, plan.request.target
        self._python = python.provide(ctx, plan.python)
        self._tools = common.build_tools(ctx, self._python)
        self._upstream = upstream.describe(ctx, sources["vllm"], stack.vllm, "empty", self._tools)
        if names := ", ".join(each.name for each in self._upstream.extensions):
            raise RequestError(
                f"vLLM's setup.py builds {names} for the device `empty`, and we compile nothing "
                "into vLLM's wheel for Ascend.",
                "Move that code into the plugin, or leave it out for this device.",
            )
        self._table = upstream.project_table(
            self._upstream.distribution, plan.version, RequirementRules()
        )
        wanted, tree = self._table["dependencies"], sources[plugin.NAME].path
        own = OwnWheel.of(self._upstream.metadata)
        resolved = lock.make(
            ctx, target, plan.plugin, plan.platform, self._python, wanted, tree, own
        )
        self.lock, self._unresolved = resolved.text, resolved.unresolved
        self._overrides = resolved.overrides
        pins = uv.pins(self.lock)
        self._torch_npu = pins["torch-npu"].version if "torch-npu" in pins else stack.torch_npu
        is_cuda = any(name.startswith("nvidia-") for name in pins)
        self._torch = TorchUsed(version=pins["torch"].version, flavour="cuda" if is_cuda else "cpu")

        whole = audit.complete(self._unresolved)
        verdicts.judge([whole], ["audit.*"] if ctx.settings.require_smoke else ())
        if whole.reason:
            ctx.reporter.warn(whole.reason)
        self._venv = None
        if isinstance(plan.kernels, Cann):
            if "torch-npu" not in pins:
                raise HostError(
                    f"The plugin compiles against torch-npu {stack.torch_npu}, which no "
                    "configured index has.",
                    "Set VLLM_FORGE_ASCEND_INDEX to one that does.",
                )
            self._venv = runtime.dependencies(ctx, self._python, plan.platform, self.lock)
            ccache.prepare(ctx)
        self._checks = AscendChecks(
            ctx, target, plan.platform, device, stack.cann, self._unresolved
        )
        levels.refuse_if_out_of_reach(self._checks.scope, self._checks.required)
        self._shared = self._checks.prepare(self._python, self.lock)
        self.environment_summary = (
            f"Python {self._python.version}, torch {stack.torch}, torch-npu {self._torch_npu}"
        )
        self.compile_summary = "vLLM for no device" + (
            f", the plugin for {target.soc_version}" if self._venv else ""
        )

    def environments(self) -> dict[str, Any]:
        return {
            "target": self._plan.request.target.name,
            "python": common.describe_python(self._plan.python, self._python),
            "compiler": None,
            "torch": self._torch.model_dump(),
            "smoke_environment": self._shared and str(self._shared.dependencies.root),
        }

    def compile(self) -> list[Path]:
        ctx, plan, sources = self._ctx, self._plan, self._sources
        vllm = empty.wheel(
            ctx, sources["vllm"], self._table, plan.request.build_number, self._tools
        )
        if not (isinstance(plan.kernels, Cann) and self._venv):
            return [vllm, sources[PUBLISHED].path]
        is_cuda = self._torch.flavour == "cuda"
        return [vllm, kernels.wheel(ctx, plan, sources, plan.kernels, self._venv, is_cuda)]

    def package(self, compiled: Sequence[Path]) -> list[Path]:
        ctx, plan, (vllm, built) = self._ctx, self._plan, compiled
        facts = provenance.made_from(plan.vllm, plan.patches)
        vllm = provenance.finish(ctx, vllm, facts, shipped=self._upstream.files)
        if isinstance(plan.kernels, Cann):
            built = repair.repair(ctx, built, "auto", None, recipe.load().provided)
            facts = provenance.made_from(plan.plugin.origin, plan.plugin.patches)
            facts.append(("compiler", f"CANN {plan.kernels.version}"))
            parts = [provenance.from_source(dep, self._sources[dep.name]) for dep in plan.deps]
            built = provenance.finish(ctx, built, facts, lambda _: parts)
        return [vllm, built]

    def audit(self, wheels: Sequence[Wheel]) -> list[Check]:
        target, record = self._plan.request.target, self.manifest(wheels, [])
        expected = {assemble.placed(name, wheels[0].path) for name in self._upstream.files}
        return audit.audit(wheels, target, record, self.lock, expected)

    def smoke(self, wheels: Sequence[Wheel]) -> list[Check]:
        return self._checks.run_once(self._shared, wheels)

    def manifest(self, wheels: Sequence[Wheel], checks: Sequence[Check]) -> Manifest:
        ctx, plan, request = self._ctx, self._plan, self._plan.request
        stack, origin, cann = plan.plugin.stack, plan.plugin.origin, plan.kernels
        glibc = policy.glibc(wheels[1].path.name)
        series = {"vllm": plan.patches, plugin.NAME: plan.plugin.patches}
        return Manifest(
            target=request.target.name,
            arch=request.arch,
            vllm=stack.vllm,
            version=plan.version,
            plugin=PluginBuilt(
                version=plan.plugin_version,
                kernels="source" if isinstance(cann, Cann) else "prebuilt",
                soc_version=request.target.soc_version,
                torch_npu=self._torch_npu,
                operators=plan.operators,
                ai_cpu_operators=tuple(o for o in stack.ai_cpu_operators if o in plan.operators),
                git=provenance.git_state(origin),
                image=stack.serving_image
                and stack.serving_image.replace("{chip}", request.target.image_word),
                overrides=self._overrides,
                claims=claims.read(self._sources[plugin.NAME].path, request.target),
            ),
            left_out=plan.left_out,
            requires=Requires(
                cpu_flags=(),
                glibc=glibc,
                lock_glibc=max(glibc, plan.platform.lock_glibc, key=Version),
                python=plan.python.minor,
                cxx_compiler="triton-ascend" not in request.target.drop,
                chip=request.target.image_word,
                cann=stack.cann,
            ),
            unresolved=self._unresolved,
            inputs=provenance.inputs(plan.vllm, recipe.FOLDER)
            | {"plugin": File(file=origin.name, sha256=origin.sha256)},
            toolchain=common.tool_versions(self._python)
            | (cann.versions if isinstance(cann, Cann) else {}),
            torch=self._torch,
            **provenance.recorded(ctx, plan.vllm, series, plan.deps, wheels, self.lock),
            checks=tuple(checks),
        )
