"""Choose the kernel library that suits this CPU. Added to vLLM by vllm-forge.

The choice is the best variant that the wheel holds and the CPU can run. FORGE_CPU_VARIANT names
another one.
"""

import ctypes
import hashlib
import json
import os
import platform
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).parent
_OVERRIDE = "FORGE_CPU_VARIANT"
_Variant = Mapping[str, Any]

# Where Linux reports each Arm flag: the entry of the auxiliary vector, and the bit in it.
_HWCAP, _HWCAP2 = 16, 26
_ARM_FLAGS = {
    "asimd": (_HWCAP, 1),
    "atomics": (_HWCAP, 8),
    "asimdhp": (_HWCAP, 10),
    "asimdrdm": (_HWCAP, 12),
    "asimddp": (_HWCAP, 20),
    "sve": (_HWCAP, 22),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
}
_PR_SVE_GET_VL = 51

# The feature that a variant needs to use a capability, by the start of torch's name for it.
# The first match counts.
_FEATURE_OF = {
    "amx": "amx",
    "avx10": "amx",
    "avx512_bf16": "avx512_bf16",
    "avx512_vnni": "avx512_bf16",
    "avx512": "avx512",
    "bf16": "bf16",
    "i8mm": "i8mm",
    "sve": "sve",
}


def _library(variant: _Variant) -> Path:
    return _PACKAGE / f"{variant['module']}.abi3.so"


def _cpu_flags() -> set[str]:
    """Without underscores. Both sources stay true under an emulator; /proc/cpuinfo may not."""
    if platform.machine() == "aarch64":
        libc = ctypes.CDLL(None)
        read = libc.getauxval
        read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
        flags = {flag for flag, (entry, bit) in _ARM_FLAGS.items() if read(entry) >> bit & 1}
        if "sve" in flags:  # the length that this process has, which may be below the CPU's longest
            flags.add(f"sve{8 * (libc.prctl(_PR_SVE_GET_VL, 0, 0, 0, 0) & 0xFFFF)}")
        return flags
    # torch writes avx512_f for Linux's avx512f, and fma3 for its fma.
    found = (name for name, yes in torch.cpu.get_capabilities().items() if yes)
    return {name.replace("_", "").replace("fma3", "fma") for name in found}


def _lacking(variant: _Variant) -> list[str]:
    have = _cpu_flags()
    return [flag for flag in variant["cpu_flags"] if flag.replace("_", "") not in have]


def _choose(known: Sequence[_Variant]) -> _Variant:
    """`known` lists every variant of this architecture, the least demanding first."""
    present = [variant for variant in known if variant["built"] and _library(variant).exists()]
    if not present:
        raise ImportError(f"vLLM has no kernel library in {_PACKAGE}. Install the wheel again.")
    if wanted := os.environ.get(_OVERRIDE):
        names = ", ".join(variant["name"] for variant in present)
        present = [variant for variant in present if variant["name"] == wanted]
        if not present:
            raise ImportError(f"{_OVERRIDE} is {wanted!r}, but this vLLM wheel holds: {names}.")
    if runnable := [variant for variant in present if not _lacking(variant)]:
        return runnable[-1]
    suitable = [variant for variant in known if not _lacking(variant)]
    advice = (
        f"Use the {suitable[-1]['name']} variant, which vllm-forge builds with "
        f"--isa {suitable[-1]['isa']}."
        if suitable
        else "No variant of vLLM's kernels runs on it."
    )
    if _lacking(present[0]) == ["fma"]:
        advice = "Use a wheel that vllm-forge builds with --tuning off."
    raise ImportError(
        f"This CPU lacks {', '.join(_lacking(present[0]))}, which the {present[0]['name']} "
        f"kernels in this vLLM wheel need. {advice}"
    )


_KNOWN = json.loads((_PACKAGE / "_cpu_variant.json").read_bytes())
_CHOSEN = _choose(_KNOWN)

NAME: str = _CHOSEN["name"]
FEATURES = frozenset(_CHOSEN["features"])
"""A constant, so that torch.compile can trace the code that consults it."""
TUNING = frozenset(_CHOSEN["tuning"])
"""The names of vllm-forge's additions to this variant."""

_TRAITS = [NAME, sorted(TUNING), sorted(_cpu_flags()), os.environ.get("ATEN_CPU_CAPABILITY")]
CACHE_TAG = "cpu-" + hashlib.sha256(json.dumps(_TRAITS).encode()).hexdigest()[:12]
"""Processes may share compiled code only if they have the same tag."""


def use_own_torch_cache() -> None:
    """A folder in the usual one. A child process inherits it, and does not add another."""
    name = "TORCHINDUCTOR_CACHE_DIR"
    folder = Path(os.environ.get(name) or f"{tempfile.gettempdir()}/torchinductor_{os.getuid()}")
    os.environ[name] = str(folder if folder.name == CACHE_TAG else folder / CACHE_TAG)


def _no() -> bool:
    return False


def only_with(feature: str, probe: Callable[[], bool]) -> Callable[[], bool]:
    """One of vLLM's questions about the CPU, made to answer no if the variant lacks `feature`."""
    return probe if feature in FEATURES else _no


def has_amx_for(dtype: Any) -> bool:
    """vLLM's own kernels for AMX are faster than ours, but take only bfloat16."""
    return "amx" in FEATURES and dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()


def _is_usable(capability: str) -> bool:
    for start, feature in _FEATURE_OF.items():
        if capability.startswith(start):
            return feature in FEATURES
    return True


def limited(capabilities: Callable[[], Mapping[str, Any]]) -> Callable[[], Mapping[str, Any]]:
    """torch.cpu.get_capabilities, made to deny what the variant cannot use."""
    # vLLM picks an SVE library by the CPU's longest vectors, and this process may have shorter.
    sve = {"sve": True, "bf16": True, "sve_max_length": int(NAME[3:])} if "sve" in FEATURES else {}
    return lambda: {name: _is_usable(name) and has for name, has in capabilities().items()} | sve


def _is_loaded(variant: _Variant) -> bool:
    try:
        ctypes.CDLL(str(_library(variant)), os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def load() -> None:
    """Register the chosen variant's kernels as torch.ops._C. Later calls change nothing."""
    for other in _KNOWN:
        if other["built"] and other is not _CHOSEN and _is_loaded(other):
            raise ImportError(
                f"vLLM's own code has loaded the {other['name']} kernels, but the wheel has chosen "
                f"the {NAME} ones. Set {_OVERRIDE}={other['name']} to choose another variant."
            )
    torch.ops.load_library(str(_library(_CHOSEN)))
