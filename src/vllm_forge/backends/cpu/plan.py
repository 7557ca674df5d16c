"""A request with everything decided that names or shapes the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from packaging.version import Version

from vllm_forge.backends.cpu.compile import seen, tuning
from vllm_forge.backends.cpu.compile.tuning import Selection
from vllm_forge.backends.cpu.request import CpuRequest
from vllm_forge.backends.cpu.schema import ONEDNN_LABELS, CpuRelease, CpuTarget, Steering, Variant
from vllm_forge.envs.python import Choice
from vllm_forge.matrix import catalog, options
from vllm_forge.matrix.schema import Platform
from vllm_forge.smoke.levels import Scope
from vllm_forge.sources.deps import Dep
from vllm_forge.sources.origin import Origin, released
from vllm_forge.sources.tree import Patch
from vllm_forge.wheels.manifest import OneDnn


@dataclass(frozen=True)
class CpuPlan:
    target: CpuTarget
    platform: Platform
    release: CpuRelease
    variants: tuple[Variant, ...]
    onednn: OneDnn
    tuning: Selection
    """Until the source has been patched, nothing is known to be left out."""
    version: str
    build_number: int | None
    interpreter: Choice
    origin: Origin
    needs_all_tuning: bool
    own_source: bool
    """Whether the user has changed the source in any way."""
    commit: str | None = None
    """As in the request."""
    misfits: Mapping[str, str] = field(default_factory=dict)
    """Our steps, apart from the tuning, that stand in for code which this source has changed."""
    patches: Sequence[Patch] = ()
    deps: Sequence[Dep] = ()
    scope: Scope = field(default_factory=lambda: Scope("audit", {}))

    @property
    def python(self) -> str:
        return self.interpreter.minor

    def without(self, misfits: Mapping[str, str]) -> CpuPlan:
        """`misfits` has the reason for each addition or step that does not fit the source."""
        additions = {name: why for name, why in misfits.items() if name in tuning.table()}
        others = {
            name: seen.loss(name, why) for name, why in misfits.items() if name not in additions
        }
        plan = self.with_tuning(self.tuning.without(additions))
        return replace(plan, misfits={**self.misfits, **others})

    def with_tuning(self, selection: Selection) -> CpuPlan:
        stock = {each.name: each for each in self.target.all_variants}
        variants = (tuning.tuned(stock[each.name], selection.applied) for each in self.variants)
        return replace(self, tuning=selection, variants=tuple(variants))

    @property
    def steering(self) -> Steering:
        return self.release.targets[self.target.name]

    @property
    def left_out(self) -> dict[str, str]:
        """Each part that the result goes without, and what is lost with it."""
        names = [*self.target.lacks, *self.release.too_new_for(self.platform.lock_glibc)]
        if self.onednn == "none":
            names.append("onednn")
        return {name: catalog.defaults().losses[name] for name in names} | dict(self.misfits)

    @property
    def folder(self) -> str:
        return options.result_folder(
            self.version,
            self.build_number,
            self.platform.arch,
            py=(self.python, catalog.defaults().default_python),
            glibc=(self.platform.lock_glibc, self.target.platform.lock_glibc),
        )


def says_stock(local_version: str | None) -> bool:
    return (local_version or "").split(".")[0] == tuning.STOCK


def make(
    request: CpuRequest,
    python: str,
    onednn: OneDnn,
    own_changes: Sequence[str] = (),
    *,
    is_tuned: bool = True,
) -> CpuPlan:
    """What follows from the request alone. `planning.decide` adds what depends on this host.

    `own_changes` holds the hashes of the user's patches, in order, and of their own sources.
    """
    labels = ["cpu"]
    if request.variants != request.target.variants:
        labels += [variant.label for variant in request.variants]
    if onednn != request.target.onednn[0]:
        labels.append(ONEDNN_LABELS[onednn])
    if not (is_tuned or says_stock(request.local_version)):
        labels.append(tuning.STOCK)
    labels += filter(None, [request.commit])
    labels += options.own_label(request.local_version, own_changes)
    held = request.release.targets[request.target.name].companions
    companions = (c for variant in request.variants for c in variant.companions if c.name in held)
    wanted = tuning.offered(request.variants, request.release.version) if is_tuned else ()
    stock = CpuPlan(
        target=request.target,
        platform=request.platform,
        release=request.release,
        variants=(*request.variants, *companions),
        onednn=onednn,
        tuning=Selection((), {}),
        version=f"{request.release.version}+{'.'.join(labels)}",
        build_number=request.build_number,
        interpreter=Choice("conda", python, None),
        origin=released("vllm", request.release.source),
        needs_all_tuning=request.tuning == "on",
        commit=request.commit,
        own_source=bool(request.source or request.patches),
    )
    return stock.with_tuning(Selection(wanted, {}))


def promised_variants(target: CpuTarget, version: Version) -> tuple[Variant, ...]:
    """The variants that a wheel's version says it holds; none if it does not say."""
    first, *rest = (version.local or "").split(".")
    if first != "cpu":
        return ()
    named = tuple(v for v in target.variants if [v.label] == rest[:1])
    return named or (() if target.one_variant_a_wheel else target.variants)


def promises_onednn(version: Version) -> bool:
    return (version.local or "").split(".")[2:3] != [ONEDNN_LABELS["none"]]
