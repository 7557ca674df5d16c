"""The files in which a model's weights are stored, and whether all of them are there."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from vllm_forge.errors import RequestError
from vllm_forge.models import config
from vllm_forge.models.config import Section

INDEX = "model.safetensors.index.json"
DOWNLOAD_AGAIN = "Download the model again."
_FORMATS = {
    "consolidated*.safetensors": "consolidated.safetensors.index.json",
    "[!.]*.safetensors": INDEX,
    "pytorch_model*.bin": "pytorch_model.bin.index.json",
}
"""The files and the index of each, in the order that vLLM prefers them."""
_SHARD = re.compile(r"(.*-)([0-9]{1,6})(-of-([0-9]{1,6})\..*)")


class Incomplete(RequestError):
    """Some of the files are there, and some are not."""


def dangling(link: Path) -> Incomplete:
    return Incomplete(
        f"{link} is a link to {link.readlink()}, which is not there.",
        "Copy or mount the files that the links lead to, or download the model again.",
    )


def _siblings(names: Collection[str]) -> set[str]:
    """These names, and those of the shards that they promise. Some count from zero."""
    found = set(names)
    shards = (m for name in names if (m := _SHARD.fullmatch(name)))
    for start, digits, end, total in {(m[1], len(m[2]), m[3], int(m[4])) for m in shards}:
        first = 0 if f"{start}{0:0{digits}}{end}" in names else 1
        found.update(f"{start}{n:0{digits}}{end}" for n in range(first, first + total))
    return found


def _listed(index: Path) -> set[str]:
    listed = config.read(index).part("weight_map") if index.is_file() else None
    return set(map(str, (listed or Section({})).values.values()))


def find(folder: Path) -> list[Path]:
    """Those that vLLM would load. A folder may hold the same weights in other formats too."""
    for pattern, index in _FORMATS.items():
        listed = _listed(folder / index)
        present = {path.name for path in folder.glob(pattern)}
        if not (present or any((folder / name).exists() for name in listed)):
            continue
        paths = [folder / name for name in sorted(listed or _siblings(present))]
        if not (absent := [path for path in paths if not path.is_file()]):
            return paths
        if link := next(filter(Path.is_symlink, absent), None):
            raise dangling(link)
        raise Incomplete(
            f"{folder} lacks {len(absent)} of the model's {len(paths)} files of weights, "
            f"such as {absent[0].name}.",
            DOWNLOAD_AGAIN,
        )
    return []


def refuse_other_things(name: str, files: Collection[str]) -> None:
    """`files` are the names in `name`, which holds no model that vLLM loads."""
    if "adapter_config.json" in files:
        raise RequestError(
            f"{name} is a LoRA adapter, and not a whole model.",
            "Serve the base model that its adapter_config.json names, and add: "
            f"-- --enable-lora --lora-modules adapter={name}",
        )
    if any(file.lower().endswith(".gguf") for file in files):
        raise RequestError(
            f"{name} has weights in llama.cpp's GGUF format, which `serve` does not load.",
            "Name the 16-bit model that they were made from, or its AWQ or GPTQ version. On a CPU, "
            "--quantize int4 or int8 makes the 16-bit model about as small while it loads.",
        )
    cached = ({Path(name).name} if "snapshots" in files else set()) | set(files)
    if models := sorted(each for each in cached if each.startswith("models--")):
        raise RequestError(
            f"{name} is a folder of Hugging Face's cache, and not a model folder.",
            f"Name the model, as in {models[0].removeprefix('models--').replace('--', '/')}, with "
            "HF_HUB_CACHE set to that cache. Or name a folder in the model's `snapshots`.",
        )
