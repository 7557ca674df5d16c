"""The command line and the environment of `vllm serve`."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import yaml

from vllm_forge import data, process
from vllm_forge.context import Context
from vllm_forge.envs import socks
from vllm_forge.errors import RequestError
from vllm_forge.installing.installation import Installation
from vllm_forge.models import quantize
from vllm_forge.models.fit import Overrides
from vllm_forge.models.hubs import hugging_face_variables
from vllm_forge.models.machine import Machine
from vllm_forge.models.support import NAMED_FORMAT
from vllm_forge.settings import PREFIX, flag, variables

_WITHHELD = ("PYTHONPATH", "PYTHONHOME", "VLLM_USE_MODELSCOPE", "VLLM_VERSION")
"""With these, the server would load another vLLM or model, or misread its own release."""
_DTYPES = {"half": "float16", "float": "float32", "auto": None}
_ABOUT_COMPILING = (
    "--compilation-config",
    "--optimization-level",
    "--no-enforce-eager",
    "-cc",
    "-O",
)
KEY_GUARD = "--middleware=forge_key_guard.KeyGuard"
LONGEST = -1
"""As a context, it asks for the longest that the cache holds."""


def _amount(text: str) -> int:
    """As vLLM reads it: 1k is 1000, and 1K is 1024. Anything else is left for vLLM to judge."""
    if not (found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([kKmMgGtT]?)", text)):
        return LONGEST
    power = " kmgt".index(found[2].lower() or " ")
    return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power)


def _count(text: str) -> int:
    if not 0 < (count := int(text)) <= 1024:
        raise ValueError
    return count


class _Theirs(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RequestError(f"An option after `--` is wrong: {message}.", "See `vllm serve --help`.")


def _from_file(name: str) -> Iterator[str]:
    """The options in the file of vLLM's --config, as it reads them."""
    try:
        options = dict(yaml.safe_load(Path(name).read_bytes()) or {})
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        message = f"Cannot read options from {name}: {' '.join(str(error).split())}."
        raise RequestError(message, "--config takes a YAML file with one option a line.") from error
    for option, value in options.items():
        if isinstance(value, bool):
            yield f"--{option}" if value else f"--no-{option}"
        elif isinstance(value, list):
            yield from (f"--{option}", *map(str, value))
        elif value is not None:
            yield f"--{option}={value}"


def theirs(words: Sequence[str]) -> argparse.Namespace:
    """Those of vLLM's own options that bear on ours. `others` holds the rest."""
    parser = _Theirs(add_help=False)
    for name in ("--dtype", "--host", "--revision", "--uds", "--ssl-certfile", "--config"):
        parser.add_argument(name)
    for name in ("--gpu-memory-utilization", "--kv-cache-dtype", "--ssl-cert-reqs"):
        parser.add_argument(name)
    for name in ("--api-key", "--served-model-name"):
        parser.add_argument(name, nargs="+")
    for name in ("--max-model-len", "--kv-cache-memory-bytes"):
        parser.add_argument(name, type=_amount)
    for name in ("--trust-remote-code", "--enforce-eager", "--enable-lora"):
        parser.add_argument(name, action="store_true")
    for name in ("tensor", "pipeline", "data"):
        parser.add_argument(f"--{name}-parallel-size", f"-{name[0]}p", type=_count)
    parser.add_argument("--port", type=int)
    parser.add_argument("--quantization", "-q")
    for name in ("--tool-call-parser", "--reasoning-parser", "--chat-template", "--tokenizer"):
        parser.add_argument(name)
    parser.add_argument("--enable-auto-tool-choice", action=argparse.BooleanOptionalAction)

    def parse(words: Sequence[str]) -> argparse.Namespace:
        dashed = (re.sub(r"^--[^=]+", lambda flag: flag[0].replace("_", "-"), w) for w in words)
        found, others = parser.parse_known_args(list(dashed))
        return argparse.Namespace(**vars(found), others=others)

    given = parse(words)
    return parse([*_from_file(given.config), *words]) if given.config else given


def unless_given(options: Mapping[str, object], given: argparse.Namespace) -> list[str]:
    """As words for vLLM, without the options that the user has set."""
    ours = {flag(name): value for name, value in options.items() if getattr(given, name) is None}
    return [name if value is True else f"{name}={value}" for name, value in ours.items()]


def features(given: argparse.Namespace, chosen: Overrides) -> list[str]:
    """The abilities that these options need."""
    is_named = given.quantization or any(w.startswith("--quantization") for w in given.others)
    used = {
        "fp8-kv-cache": str(given.kv_cache_dtype).startswith("fp8"),
        NAMED_FORMAT: is_named and not chosen.quantize,
        "lora": given.enable_lora,
        "speculation": any(word.startswith(("--spec", "-sc")) for word in given.others),
        "prompt-embeddings": "--enable-prompt-embeds" in given.others,
        "logits-processors": any(word.startswith("--logits-processors") for word in given.others),
    }
    return [name for name, is_used in used.items() if is_used]


def compiles(ctx: Context, given: argparse.Namespace, machine: Machine) -> bool:
    """On a CPU, compiling takes minutes and gains little; see docs/measurements.md."""
    if given.enforce_eager or any(word.startswith(_ABOUT_COMPILING) for word in given.others):
        return not given.enforce_eager
    return (
        machine.has_own_memory if ctx.settings.compile == "auto" else ctx.settings.compile == "on"
    )


def _quantize(ctx: Context, given: argparse.Namespace, machine: Machine) -> str | None:
    if given.quantization is None:
        return ctx.settings.quantize
    is_ours = given.quantization in quantize.BITS and not machine.has_own_memory
    return given.quantization if is_ours else None


def overrides(ctx: Context, given: argparse.Namespace, machine: Machine) -> Overrides:
    legacy = _amount(os.environ.get("VLLM_CPU_KVCACHE_SPACE", "") + "G")
    return Overrides(
        dtype=_DTYPES.get(given.dtype, given.dtype) or ctx.settings.dtype,
        context=max(0, given.max_model_len or 0) or ctx.settings.context,
        workers=given.tensor_parallel_size,
        kv_cache_bytes=max(0, legacy) or max(0, given.kv_cache_memory_bytes or 0) or None,
        stages=given.pipeline_parallel_size or 1,
        replicas=given.data_parallel_size or 1,
        compiles=compiles(ctx, given, machine),
        threads=ctx.settings.threads,
        quantize=_quantize(ctx, given, machine),
        users=ctx.settings.users,
    )


def environment(ctx: Context, installed: Installation) -> dict[str, str]:
    """The user's own variables win."""
    users = {
        k: v for k, v in variables().items() if not k.startswith(PREFIX) and k not in _WITHHELD
    }
    users |= {"PATH": process.search_path([installed.venv.bin]), "PYTHONNOUSERSITE": "1"}
    modules = [*socks.variables(ctx).values(), str(data.RECIPES / "server")]  # for KEY_GUARD
    ours = {
        "PYTHONPATH": os.pathsep.join(modules),
        "PYTHONSAFEPATH": "1",  # or a checkout in the current folder would be imported
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # the workers' own sockets
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if installed.compiler:
        ours["CXX"] = str(installed.compiler)
    if ctx.settings.api_key:
        users["VLLM_API_KEY"] = ctx.settings.api_key.get_secret_value()
    return ours | users | hugging_face_variables(ctx)
