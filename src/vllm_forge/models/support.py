"""Whether a machine's kernels run a model at all, and in which dtypes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from vllm_forge.models import quantize
from vllm_forge.models.config import Section
from vllm_forge.models.formats import Format
from vllm_forge.models.machine import Machine
from vllm_forge.wheels.manifest import Claims

_FAMILIES = {
    "gated-delta": ("linear_num_value_heads", "qwen3_5", "qwen3_next"),
    "state-space": ("state_size", "ssm_state_size", "mamba_d_state", "mamba", "nemotron_h"),
    "short-convolution": ("conv_L_cache", "lfm2"),
    "latent-attention": ("kv_lora_rank", "deepseek_v"),
}
"""The keys of config.json, and the starts of its model_type, that show each."""
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_FOUR_BIT = ("awq", "gptq", "auto-round")
_WITH_EXPERTS = ("awq", "gptq", "modelslim")
"""The formats that are known to run with experts and without, even with vLLM's own kernels."""
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
_FOR_OTHERS = {
    "bitsandbytes": "bitsandbytes weights need a GPU",
    "mlx": "these weights are for Apple's MLX",
    "modelslim": "ModelSlim's weights need an Ascend NPU",
    "nvfp4": "vLLM has no CPU kernel for NVFP4",
}
NAMED_FORMAT = "named-format"
"""Among the needs, it says that the user has given vLLM's --quantization."""
_EXTRAS = {"speech": "audio"}
"""What vLLM needs to read the input of each kind of request."""


@dataclass(frozen=True)
class Support:
    dtypes: tuple[str, ...]
    """Never empty, so that the sizes of a model that does not run can be given too."""
    runs: bool | None = True
    """None if it is not known."""
    reason: str | None = None
    advice: str = ""


def needs(config: Section) -> Iterator[str]:
    for family, signs in _FAMILIES.items():
        if config.text.word("model_type").startswith(signs) or any(
            map(config.text.values.get, signs)
        ):
            yield family


def formats(machine: Machine) -> str:
    """Those that it runs, for advice. Empty if there are none."""
    rows = machine.abilities.values()
    return "; ".join(row.title for row in rows if row.kind == "format" and row.runs)


def _other_weights(machine: Machine) -> str:
    others = f", or one of these formats: {formats(machine)}" if formats(machine) else ""
    return f"Use unquantised weights{others}."


def _claimed(config: Section, claims: Claims) -> str | None:
    """The status of this family in the plugin's table, which has names such as Qwen3-Moe."""

    def plain(name: str) -> str:
        return re.sub(r"[^a-z0-9]", "", name.lower())

    kind = plain(config.word("model_type"))
    named = {plain(name): status for name, status in claims.models.items()}
    related = (s for name, s in named.items() if name.startswith(kind) and s != "unsupported")
    return named.get(kind) or next(related, None)


def _has_our_kernels(machine: Machine) -> bool:
    """With them, a format's row holds for more kinds of checkpoint."""
    return machine.runs("other-experts")


def _doubt(config: Section, weights: Format | None, machine: Machine) -> str | None:
    """Why neither the table nor the plugin says that this model runs."""
    if weights:
        what, untried = f"{weights.name} weights", [weights.untried]
        if not _has_our_kernels(machine):
            untried.append(weights.only_tuned)
            is_usual = _has_experts(config) == (weights.name == "mxfp4")
            if not (is_usual or weights.name in _WITH_EXPERTS):
                untried.append("experts" if _has_experts(config) else "no experts")
        if weights.name not in machine.abilities or any(untried):
            what += f" with {', '.join(filter(None, untried))}" if any(untried) else ""
            return f"We do not know whether the {machine.name} kernels run {what}."
    if machine.claims and machine.claims.models:
        status = _claimed(config, machine.claims) or "not listed"
        if status not in ("supported", "experimental"):
            return f"In the plugin's table for {machine.name}, this family is {status}."
    return None


def _has_experts(config: Section) -> bool:
    return any(map(config.text.values.get, _EXPERTS))


def _cannot_quantize(weights: Format | None, machine: Machine) -> tuple[str, str] | None:
    """The reason and the advice."""
    if weights:
        return (
            f"--quantize takes an unquantised checkpoint, and this one has {weights.name} weights.",
            "Leave out the option, or name the 16-bit model that this one was made from.",
        )
    if machine.has_own_memory:
        return f"--quantize does not apply to {machine.name}.", "Use a quantised checkpoint."
    if not machine.runs(quantize.ABILITY):
        return (
            f"The {machine.name} kernels of this wheel cannot quantise a model while it loads.",
            "Build the wheel again with --tuning on, or leave out the option.",
        )
    return None


def _only_elsewhere(config: Section, weights: Format, machine: Machine) -> str | None:
    """Why a CPU does not run these weights, where the table does not say it."""
    if weights.name == "auto-round" and _has_experts(config) and not _has_our_kernels(machine):
        return "on a CPU, vLLM cannot load experts that AutoRound has quantised"
    return None if weights.name in machine.abilities else _FOR_OTHERS.get(weights.name)


def decide(
    config: Section,
    weights: Format | None,
    needed: Iterable[str],
    machine: Machine,
    asked_dtype: str | None,
    add_extra: Callable[[str], str | None],
) -> Support:
    """`needed` are further abilities. `add_extra` gives the command that adds a missing extra."""
    dtypes, limits = machine.works, []
    if config.text.word("model_type") in _NO_FLOAT16:
        dtypes = tuple(dtype for dtype in dtypes if dtype != "float16")
        limits.append("this model overflows in float16")
    wanted = [*([weights.name] if weights else []), *needs(config), *needed]
    if weights and weights.name in _FOUR_BIT and _has_experts(config):
        wanted.append("four-bit-experts")
    rows = {name: machine.abilities[name] for name in wanted if name in machine.abilities}
    for row in rows.values():
        if row.runs and (fewer := tuple(d for d in dtypes if d in row.dtypes)) != dtypes:
            dtypes = fewer
            limits.append(row.reason or row.title)
    # The kernels of most formats take only 16 bits, and float32 would gain nothing there.
    halves = tuple(dtype for dtype in dtypes if dtype != "float32")
    shown = (halves if weights or quantize.ABILITY in wanted else ()) or dtypes or machine.works

    def no(reason: str, *advice: str | None) -> Support:
        return Support(shown, False, reason, " ".join(filter(None, advice)))

    if quantize.ABILITY in wanted and (refusal := _cannot_quantize(weights, machine)):
        return no(*refusal)
    for name, row in rows.items():
        extra = machine.enabled_by.get(name)
        if not row.runs and not (extra and not add_extra(extra)):
            return no(
                f"The {machine.name} kernels do not run {row.title}: {row.reason}.",
                _other_weights(machine) if row.kind == "format" else None,
                machine.elsewhere.get(name),
                extra and f"Add it with: {add_extra(extra)}",
            )
    taken = machine.claims and machine.claims.formats
    if weights and taken and weights.name not in rows and weights.method not in taken:
        why = f"the plugin says that it takes only {', '.join(taken)}"
        return no(
            f"{machine.name} does not run {weights.name} weights: {why}.", _other_weights(machine)
        )
    if machine.claims and _claimed(config, machine.claims) == "unsupported":
        return no("The plugin says that it does not support this family.", "Choose another model.")
    if weights and not machine.claims and (lack := _only_elsewhere(config, weights, machine)):
        return no(
            f"The {machine.name} kernels do not run this model: {lack}.", _other_weights(machine)
        )
    if weights and not weights.is_announced and NAMED_FORMAT not in wanted:
        return no(
            "The weights are quantised, but config.json does not say so.",
            f"Give `serve` the option `-- --quantization {weights.method}`."
            if weights.method
            else "Get the config.json that belongs to these weights.",
        )
    if not dtypes:
        return no(
            f"No dtype of {machine.name} suits this model: {', and '.join(limits)}.",
            "Choose another model.",
        )
    if asked_dtype in machine.works and asked_dtype not in dtypes:
        return no(
            f"This model does not run in {asked_dtype}: {', and '.join(limits)}.",
            f"Use {' or '.join(dtypes)}.",
        )
    for extra in filter(None, map(_EXTRAS.get, wanted)):
        if command := add_extra(extra):
            return no(
                f"This model needs the extra `{extra}`, which is not installed.",
                f"Add it with: {command}",
            )
    doubt = _doubt(config, weights, machine)
    return Support(shown, None if doubt else True, doubt)
