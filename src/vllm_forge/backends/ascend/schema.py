"""The Ascend targets, and their part of each release's file."""

from __future__ import annotations

import re

from packaging.version import Version

from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Archive, Data, Pin, Release, Target


class AscendTarget(Target):
    soc_version: str
    """Exactly as the plugin's scripts match it: an alias such as 910b skips every operator."""
    device_type: str
    """What the plugin's _build_info.py calls the chip."""
    kernel_folder: str
    image_word: str
    npu_names: re.Pattern[str]
    """What `npu-smi info` calls the chip."""
    name_in_docs: re.Pattern[str]
    """What the plugin's table of models calls it."""
    own_code: str | None = None
    """The folder of the plugin that holds this chip's attention and formats, if it has its own."""
    dtypes: tuple[str, ...] = ("bfloat16", "float16")
    cache_share: float = 1
    """How much of the remaining memory the plugin gives to the KV cache."""
    long_mask_before: str = "0"
    """With an older torch-npu, attention keeps masks that grow with the square of the context."""
    ops_word: str
    """What the name of CANN's ops package calls the chip."""
    has_plain_wheels: bool = False
    """Whether the plugin's wheels on the main index are for this chip."""
    oldest_plugin: str = "0"
    linear_attention_word: str | None = None
    """How the name of its flash-linear-attention package ends, if it uses one."""
    devices: tuple[str, ...] = ("davinci0", "davinci_manager", "devmm_svm", "hisi_hdc")
    """The files in /dev that a container needs for one card."""
    operator: str | None = None
    """The plugin's operator that the smoke test runs."""
    drop: tuple[str, ...] = ()

    def takes(self, plugin: str) -> bool:
        return Version(plugin) >= Version(self.oldest_plugin)


class Stack(Data):
    """What one source of the Ascend plugin pins."""

    plugin: str
    vllm: str
    torch: str
    torch_npu: str
    cann: str
    pythons: tuple[str, ...]
    image: str
    """Upstream's build image, with {chip} and {python} to fill in."""
    serving_image: str | None = None
    """The one that upstream serves from, with {chip} to fill in."""
    linear_attention: str | None = None
    """The version of flash-linear-attention that its Dockerfile adds. Every worker imports it."""
    operators: dict[str, tuple[str, ...]]
    """By kernel folder."""
    formats: dict[str, tuple[str, ...]] = {}
    """Those that it takes, by kernel folder."""
    ai_cpu_operators: tuple[str, ...] = ()
    """Those that run on the card's own CPU, and so have no kernel folder."""


class Ascend(Data):
    """The listed stack of one release."""

    glibc: str
    patches: tuple[str, ...] = ()
    source: Archive
    wheels: tuple[Archive, ...]
    stack: Stack
    deps: dict[str, Pin]


class AscendRelease(Release):
    ascend: Ascend | None = None


def targets() -> dict[str, AscendTarget]:
    return catalog.targets("ascend", AscendTarget)


def stacks() -> list[Ascend]:
    """The listed ones, the oldest first."""
    return [found.ascend for found in catalog.releases(AscendRelease) if found.ascend]
