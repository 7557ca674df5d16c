"""The static checks of an Ascend plugin's wheel, and of the set that it belongs to."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_forge.backends.ascend import recipe, schema
from vllm_forge.backends.ascend.releases import pins
from vllm_forge.backends.ascend.schema import AscendTarget
from vllm_forge.envs import uv
from vllm_forge.settings import PREFIX
from vllm_forge.wheels.audit import Audit, outcome
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.manifest import Manifest
from vllm_forge.wheels.policy import some
from vllm_forge.wheels.wheel import Wheel

ON_THE_CARD = r"^vllm_ascend/.*/(tbe/kernel|aicpu_kernel)/"
_BUILD_INFO = "vllm_ascend/_build_info.py"
_KERNEL = re.compile(r"vllm_ascend/_cann_ops_custom/.*/kernel/(ascend\w+)/(\w+)/[^/]+\.o")
_AI_CPU = "vllm_ascend/_cann_ops_custom/*/aicpu_kernel/impl/*.so"
_OPERATOR_API = "vllm_ascend/_cann_ops_custom/*/libcust_opapi.so"


def device_type(wheel: Wheel) -> str | None:
    text = wheel.text(_BUILD_INFO) if _BUILD_INFO in wheel.files else ""
    found = re.search(r"""^__device_type__ = ['"](\w+)""", text, re.MULTILINE)
    return found[1] if found else None


@dataclass
class PluginAudit:
    wheel: Wheel
    target: AscendTarget
    wanted: Collection[str] | None
    """The operators that its source builds for the chip, if that is known."""
    on_ai_cpu: Collection[str] = ()

    def _kernels(self) -> set[tuple[str, str]]:
        return {(m[1], m[2]) for name in self.wheel.files if (m := _KERNEL.fullmatch(name))}

    def plugin(self) -> Iterator[str]:
        general = Audit(
            replace(self.wheel, device_code=ON_THE_CARD), provided=recipe.load().provided
        )
        yield from general.tags()
        yield from general.elf()
        yield from general.contents()

    def chip(self) -> Iterator[str]:
        target = self.target
        names = {other.device_type: other.name for other in schema.targets().values()}
        if (found := device_type(self.wheel)) != target.device_type:
            made_for = names.get(found, found) if found else "no chip"
            yield f"the plugin is built for {made_for}, not {target.name}"
        if others := sorted({folder for folder, _ in self._kernels()} - {target.kernel_folder}):
            yield f"it holds kernels for {some(others)}, not {target.kernel_folder}"

    def operators(self) -> Iterator[str]:
        held = {name for folder, name in self._kernels() if folder == self.target.kernel_folder}
        # A few kernels' folders add one of these to their operator's name.
        held |= {name.removeprefix("vllm_ascend_").removesuffix("_apt") for name in held}
        wanted, patterns = set(self.wanted or ()), ["vllm_ascend/vllm_ascend_C*.so"]
        if missing := sorted(wanted - set(self.on_ai_cpu) - held):
            yield f"{len(missing)} of its {len(wanted)} operators have no kernels: {some(missing)}"
        if self.wanted is None and not held:
            yield f"it has no operators for {self.target.kernel_folder}"
        patterns += [_OPERATOR_API] if wanted or held else []
        patterns += [_AI_CPU] if wanted.intersection(self.on_ai_cpu) else []
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in self.wheel.files):
                yield f"it lacks {pattern}"

    def checks(self) -> list[Check]:
        done = [outcome(part) for part in (self.plugin, self.chip, self.operators)]
        if self.wanted is None and done[-1].status == "passed":
            remark = "this release's list of operators is not known, so some may be missing"
            done[-1] = done[-1].model_copy(update={"reason": remark})
        return done


@dataclass
class SetAudit:
    vllm: Wheel
    plugin: Wheel
    target: AscendTarget
    record: Manifest
    locked: dict[str, uv.Pin]

    def versions(self) -> Iterator[str]:
        record, vllm, plugin = self.record, self.vllm, self.plugin
        assert record.plugin is not None
        if vllm.version.public != record.vllm:
            yield f"the plugin is for vLLM {record.vllm}, not {vllm.version.public}"
        if "cpu" in str(vllm.version) or vllm.libraries:
            yield f"vLLM {vllm.version} is built for a device of its own"
        yield from Audit(vllm).bare_version()
        if plugin.version != Version(record.plugin.version):
            yield f"the plugin is {plugin.version}, not {record.plugin.version}"
        python = "cp" + record.requires.python.replace(".", "")
        if not any(
            t.interpreter == python and t.platform.endswith(record.arch) for t in plugin.tags
        ):
            yield f"{plugin.path.name} is not for Python {record.requires.python} on {record.arch}"
        torch = self.locked.get("torch")
        if not torch or Version(torch.version).release != Version(record.plugin.torch_npu).release:
            yield f"the lock lacks the torch that torch-npu {record.plugin.torch_npu} is built for"

    def _requirements(self) -> Iterator[Requirement]:
        """Those of both wheels that apply to the hosts, after the overrides."""
        python = self.record.requires.python
        hosts = {"platform_machine": self.record.arch, "python_version": python, "extra": ""}
        assert self.record.plugin is not None
        followed = map(Requirement, (*recipe.load().overrides, *self.record.plugin.overrides))
        overrides = {canonicalize_name(item.name): item for item in followed}
        for item in map(Requirement, (*self.vllm.requirements, *self.plugin.requirements)):
            if not item.marker or item.marker.evaluate(hosts | {"python_full_version": python}):
                yield overrides.get(canonicalize_name(item.name), item)

    def lock(self) -> Iterator[str]:
        excused = {*recipe.load().drop, *self.target.drop, *self.record.left_out}
        excused.update(canonicalize_name(Requirement(t).name) for t in self.record.unresolved)
        own = {wheel.name: uv.Pin(str(wheel.version), "") for wheel in (self.vllm, self.plugin)}
        for item in self._requirements():
            name, exact = canonicalize_name(item.name), pins.exact_version(item)
            if name in excused:
                continue
            if not (pin := own.get(name) or self.locked.get(name)):
                yield f"the lock lacks {item.name}"
            elif name in uv.TORCH_FAMILY and exact:
                if Version(pin.version).public != Version(exact).public:
                    yield f"the lock has {name} {pin.version}, not {exact}"
            elif not item.specifier.contains(pin.version, prereleases=True):
                yield f"the lock has {name} {pin.version}, not {item.specifier}"
        if "triton" in self.locked:
            yield "the lock has triton, which overwrites the files of triton-ascend"
        if unhashed := [name for name, pin in self.locked.items() if "--hash=" not in pin.text]:
            yield f"the lock has no hash for {some(unhashed)}"


def settings_for(unresolved: Iterable[str]) -> list[str]:
    names = ("TORCH" if text.startswith("torch==") else "ASCEND" for text in unresolved)
    return [f"{PREFIX}{name}_INDEX" for name in sorted(set(names))]


def complete(unresolved: Sequence[str]) -> Check:
    if not unresolved:
        return Check(name="audit.complete", status="passed")
    reason = (
        f"no configured index has {', '.join(unresolved)}, so this stack cannot generate yet; "
        f"build again with {' and '.join(settings_for(unresolved))} set to one that does"
    )
    return Check(name="audit.complete", status="not_run", reason=reason)


def audit(
    wheels: Sequence[Wheel],
    target: AscendTarget,
    record: Manifest,
    lock: str,
    expected_files: Collection[str] = (),
) -> list[Check]:
    """Hold both wheels and the lock against what `record` says of them."""
    (vllm, plugin), built = wheels, record.plugin
    assert built is not None
    whole = SetAudit(vllm, plugin, target, record, uv.pins(lock))
    return [
        *Audit(vllm, expected_files).checks(),
        *PluginAudit(plugin, target, built.operators, built.ai_cpu_operators).checks(),
        *map(outcome, (whole.versions, whole.lock)),
        complete(record.unresolved),
    ]
