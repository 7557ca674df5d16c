"""Put together what the config, the checkpoint, the wheel's table and vLLM say of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vllm_forge.context import Context
from vllm_forge.errors import RequestError
from vllm_forge.models import ask_vllm, config, formats, layouts, quantize, support
from vllm_forge.models.ask_vllm import Answer
from vllm_forge.models.checkpoint import Checkpoint
from vllm_forge.models.config import Section, UnknownShape
from vllm_forge.models.formats import Format
from vllm_forge.models.hubs import Place
from vllm_forge.models.machine import Machine
from vllm_forge.models.model import Layout, Model, Weights
from vllm_forge.models.support import Support

_FROM_LAYOUT = ("parameters", "kv_bytes_per_token", "model_max_context")
_NVFP4_GROWTH = 5 / 4.5
"""Our kernels keep each of its 8-bit scales in 16 bits."""


@dataclass
class Assessment:
    """Each part is worked out when it is first needed, since asking vLLM takes seconds."""

    ctx: Context
    place: Place
    machine: Machine
    vllm: ask_vllm.Vllm | None
    dtype: str | None = None
    """The one that the user chose."""
    features: Sequence[str] = ()
    """The abilities that the user's options need."""
    quantize: str | None = None
    """What the user wants the weights to become while they load."""

    @cached_property
    def config(self) -> Section:
        return config.read(self.place.config)

    @cached_property
    def format(self) -> Format | None:
        paths = filter(Path.is_file, map(self.place.config.with_name, formats.FILES))
        stated = formats.of(self.config, {path.name: config.read(path) for path in paths})
        return stated or formats.of(self.config, tensors=self.checkpoint.tensors)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.place.checkpoint(self.ctx)

    def _by_table(self, *further: str) -> Support:
        def add_extra(name: str) -> str | None:
            if self.vllm:
                return self.vllm.installed.command_to_add(name)
            return f"vllm-forge install PATH --extra {name}"

        needed = [*self.features, *further, *[quantize.ABILITY] * bool(self.quantize)]
        return support.decide(self.config, self.format, needed, self.machine, self.dtype, add_extra)

    @cached_property
    def _answer(self) -> Answer:
        usable = self._by_table().dtypes
        # Sizes scale from any dtype, and most kernels take bfloat16.
        usual = "bfloat16" if "bfloat16" in usable else usable[0]
        dtype, stored = self.dtype if self.dtype in usable else usual, self.checkpoint
        answer = (
            ask_vllm.ask(self.ctx, self.vllm, self.place, stored, dtype) if self.vllm else Answer()
        )
        if absent := answer.missing:
            more = f", and for {len(absent) - 1} more of its parameters" if absent[1:] else ""
            raise RequestError(
                f"{self.place.name} has no weights for {absent[0]}{more}.",
                "Download the whole model again, and check that config.json belongs to it.",
            )
        return answer

    def check_download(self) -> None:
        """Raises unless the weights that vLLM has just got from a hub are whole."""
        if self.place.hub != "folder" and not (self.checkpoint.tensors or self.checkpoint.files):
            _ = replace(self, place=replace(self.place, hub="folder"))._answer

    @cached_property
    def support(self) -> Support:
        if (quick := self._by_table()).runs is False:
            return quick
        if refusal := self._answer.refusal:
            what, advice = "this model", "Choose another model."
            if self.vllm and set(self.vllm.words) - {"--enforce-eager"}:
                what, advice = (
                    f"{what} or its options",
                    "Correct the options, or choose another model.",
                )
            return Support(
                quick.dtypes, False, f"vLLM cannot run {what}: {refusal.rstrip('.')}.", advice
            )
        return self._by_table(layout.kind) if (layout := self._answer.layout) else quick

    @property
    def verdict(self) -> dict[str, object]:
        found = self.support
        reason = f"{found.reason} {found.advice}".strip() if found.reason else None
        return {"runs": found.runs, "reason": reason}

    def _layout(self) -> tuple[Layout, tuple[str, ...]]:
        if self._answer.layout:
            return self._answer.layout, ()
        try:
            return layouts.estimate(self.config), _FROM_LAYOUT
        except UnknownShape as error:
            if not (why := self._answer.unknown):
                raise
            advice = "`serve` can still try it, and then lets vLLM choose the context."
            raise UnknownShape(f"vLLM could not build it without weights: {why}", advice) from error

    @cached_property
    def stored(self) -> Weights | None:
        """As the checkpoint gives them."""
        return self.checkpoint.weights(self.config, bool(self.format))

    @cached_property
    def _as_stored(self) -> Model:
        (layout, estimated), weights = self._layout(), self.stored
        if not weights:
            weights = self.format.estimate(layout) if self.format else Weights(layout.parameters)
            estimated += ("weights_bytes",) if self.format or estimated else ()
        elif not (estimated or weights.packed_bytes):
            # A checkpoint may hold more than vLLM loads, such as a head for another task.
            weights = Weights(min(weights.values, layout.parameters))
        if self.format and self.format.name == "nvfp4" and self.machine.runs("nvfp4"):
            weights = replace(weights, packed_bytes=int(weights.packed_bytes * _NVFP4_GROWTH))
        group = self.format.group if self.format else 0
        return Model(layout, weights, self.config.dtype, estimated, group)

    def quantized(self, mode: str) -> Model:
        return quantize.applied(mode, self._as_stored, self.config, self.checkpoint)

    @cached_property
    def with_quantize(self) -> Support:
        """What `support` would be with that option."""
        return self._by_table(quantize.ABILITY)

    @cached_property
    def model(self) -> Model:
        """Raises UnknownShape."""
        if self.quantize and not self.format:
            return self.quantized(self.quantize)
        return self._as_stored
