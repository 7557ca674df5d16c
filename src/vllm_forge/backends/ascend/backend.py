"""The Ascend back end's answers to shared code."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_forge.backends.ascend import container, recipe, request, schema, shipment
from vllm_forge.backends.ascend.checks import artifact
from vllm_forge.backends.ascend.checks.audit import settings_for
from vllm_forge.backends.ascend.host import cann, doctor, hardware, launcher
from vllm_forge.backends.ascend.job import AscendJob
from vllm_forge.backends.ascend.releases import new_release, published, stacks
from vllm_forge.backends.ascend.schema import Ascend
from vllm_forge.backends.protocol import Backend, Rows
from vllm_forge.context import Context
from vllm_forge.envs import records
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import HostError
from vllm_forge.installing.installation import OURS
from vllm_forge.models.placement import Placement
from vllm_forge.settings import usual_index
from vllm_forge.wheels.manifest import Manifest
from vllm_forge.wheels.wheel import Wheel


class AscendBackend(Backend):
    name = "ascend"
    installs_compiler = False
    targets = staticmethod(schema.targets)
    shipment = staticmethod(shipment.gather)
    container = staticmethod(container.write)
    audit = staticmethod(artifact.audit)
    smoke = staticmethod(artifact.smoke)
    examine_host = staticmethod(doctor.examine)
    check_hardware = staticmethod(hardware.check_hardware)
    machine = staticmethod(hardware.machine)

    def releases(self, target: str) -> list[str]:
        return [each.stack.vllm for each in self._stacks(target)]

    def _stacks(self, target: str) -> list[Ascend]:
        return [s for s in schema.stacks() if schema.targets()[target].takes(s.stack.plugin)]

    def default_release(self, target: str) -> str:
        return stacks.default().stack.vllm

    def newer_plugins(self, ctx: Context) -> dict[str, str | None]:
        return {published.NAME: new_release.newer(ctx)}

    def list_release(self, ctx: Context) -> dict[str, Any] | None:
        return new_release.write(ctx) if ctx.settings.plugin else None

    def describe(self, ctx: Context, target: str) -> dict[str, Any]:
        own, fields = (
            schema.targets()[target],
            {"plugin", "vllm", "torch", "torch_npu", "cann", "pythons"},
        )
        return {
            "soc_version": own.soc_version,
            "kernels": ["auto", "source", "prebuilt"],
            "stacks": [
                row.stack.model_dump(include=fields) | {"glibc": row.glibc}
                for row in self._stacks(target)
            ],
        }

    def target_rows(self, described: dict[str, Any]) -> Rows:
        yield "chip", described["soc_version"]
        yield "--arch", ", ".join(described["arches"])
        yield "--kernels", ", ".join(described["kernels"])
        for stack in described["stacks"]:
            pins = f"plugin {stack['plugin']}, torch {stack['torch']}, CANN {stack['cann']}"
            yield "--vllm", f"{stack['vllm']}: {pins}, Python {', '.join(stack['pythons'])}"

    def release_job(self, target: str, options: Mapping[str, str]) -> dict[str, Any]:
        own = {"task": "containerfile", "kernels": "source", "ascend_index": self.vendor_index()}
        return super().release_job(target, options) | own

    def job(self, ctx: Context) -> AscendJob:
        return AscendJob(ctx, request.from_settings(ctx.settings, ctx.host))

    def options_of(self, record: Manifest) -> tuple[dict[str, object], list[str]]:
        assert record.plugin is not None
        plugin, labels = record.plugin.version.partition("+")[0], record.version.partition("+")[2]
        options: dict[str, object] = {
            "arch": record.arch,
            "kernels": record.plugin.kernels,
            "plugin": plugin,
        }
        if record.plugin.kernels == "prebuilt":  # a compile follows the glibc of its host
            options["glibc"] = record.requires.lock_glibc
        return options, labels.split(".")[1:]

    def plan_rows(self, plan: dict[str, Any]) -> Rows:
        plugin = plan["plugin"]
        pins = f"torch-npu {plugin['torch_npu']}, CANN {plugin['cann']}"
        yield "plugin", f"{plugin['kernels']}, for {plugin['soc_version']}, {pins}"
        found = [f"{name} {version}" for name, version in plan["host"]["versions"].items()]
        found += [f"NPU {chip['name']}" for chip in plan["host"]["npus"]]
        yield "this host", ", ".join(found) or "no CANN and no NPU"

    def recognises(self, wheel: Wheel) -> bool:
        return wheel.package == "vllm_ascend"

    def server_environment(
        self, ctx: Context, venv: Venv, placed: Placement | None, env: dict[str, str]
    ) -> dict[str, str]:
        found = hardware.device(ctx).cann
        assert found is not None
        if (venv.bin / "g++").resolve().is_relative_to((venv.root / OURS).resolve()):
            raise HostError(
                f"{venv.root} holds a GCC whose libraries do not load beside torch-npu.",
                "Run `install` again with its result, which takes that compiler off PATH.",
            )
        return cann.environment(found, env | hardware.show_only(placed))

    def host_compiler(self, record: Manifest) -> Path | None:
        return launcher.compiler() if record.requires.cxx_compiler else None

    def check_installed(self, ctx: Context, venv: Venv) -> None:
        if "triton-ascend" in records.installed(venv.site_packages):
            found = hardware.device(ctx).cann
            assert found is not None
            launcher.check(ctx, venv, found)

    def base_image(self, record: Manifest, system: str | None) -> str:
        named = record.plugin and record.plugin.image
        image = named or recipe.load().base_image.format(**record.requires.model_dump())
        return re.sub(r"ubuntu[\d.]+", "openeuler24.03", image) if system else image

    def container_options(self, record: Manifest) -> list[str]:
        devices = (f"--device=/dev/{name}" for name in schema.targets()[record.target].devices)
        mounts = (f"--volume={path}:{path}:ro" for path in recipe.load().driver_mounts)
        return [f"--group-add={recipe.load().device_group}", *devices, *mounts]

    def index_name(self, record: Manifest) -> str:
        is_prebuilt = record.plugin and record.plugin.kernels == "prebuilt"
        return record.arch + ("-prebuilt" if is_prebuilt else "")

    def runs_on(self, record: Manifest) -> list[str]:
        return [f"{schema.targets()[record.target].description}, in an {record.arch} host"]

    def vendor_index(self) -> str:
        return usual_index("ascend_index")

    def advice_for_unresolved(self, unresolved: Sequence[str]) -> str:
        settings = " and ".join(settings_for(unresolved))
        return f"Build it again with {settings} set to `auto`, or to an index that has that."


BACKEND = AscendBackend()
