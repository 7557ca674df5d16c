"""A model on this host, as the back end of the installed result sees it."""

from collections.abc import Sequence

from vllm_forge import backends
from vllm_forge.backends.protocol import Hosts
from vllm_forge.context import Context
from vllm_forge.errors import HostError
from vllm_forge.installing.installation import Installation
from vllm_forge.models import hubs
from vllm_forge.models.ask_vllm import Vllm
from vllm_forge.models.assessment import Assessment
from vllm_forge.models.machine import Machine
from vllm_forge.serving import launch
from vllm_forge.wheels.manifest import Manifest


def machine(ctx: Context, installed: Manifest | None) -> Machine:
    asked = [backends.for_result(installed)] if installed else reversed(backends.every())
    if found := next(filter(None, (backend.machine(ctx, installed) for backend in asked)), None):
        return found
    raise HostError("None of vLLM's kernels runs on this host.", "`doctor` says why.")


def assess(
    ctx: Context, name: str, installed: Installation | None, further: Sequence[str] = ()
) -> Assessment:
    """`further` are options of `vllm serve`."""
    given, vllm = launch.theirs(further), None
    place = hubs.locate(ctx, name, given.revision)
    here = machine(ctx, installed.record if installed else None)
    chosen = launch.overrides(ctx, given, here)
    if installed:
        hosts: Hosts = backends.for_result(installed.record)
        words = further if chosen.compiles else ["--enforce-eager", *further]
        if chosen.quantize and given.quantization:  # we ask about the model as it is stored
            words = [*words, "--quantization=None"]
        try:
            hosts.check_hardware(ctx, installed.record)
            env = hosts.server_environment(
                ctx, installed.venv, None, launch.environment(ctx, installed)
            )
            vllm = Vllm(installed, env, words)
        except HostError as error:
            vllm = Vllm(installed, {}, words, obstacle=error.message)
    needed = launch.features(given, chosen)
    return Assessment(ctx, place, here, vllm, chosen.dtype, needed, chosen.quantize)
