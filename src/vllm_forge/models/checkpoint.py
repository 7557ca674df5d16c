"""The size of a model's weights, from the headers or the index of its safetensors files."""

from __future__ import annotations

import json
import math
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from vllm_forge.errors import RequestError
from vllm_forge.models import config, weight_files
from vllm_forge.models.config import BYTES, Section
from vllm_forge.models.model import Weights
from vllm_forge.models.weight_files import DOWNLOAD_AGAIN, INDEX

_MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""
_CONVERTED = ("F64", "F32", "F16", "BF16")
_SCALES = re.compile(r"scale|zeros?$|zero_point|_offset$")
_NEVER_LOADED = re.compile(
    r"(^|\.)mtp\.|\.attn\.(masked_)?bias$|position_ids$|rotary_emb\.inv_freq$"
)
"""Layers for speculation, and tables that older checkpoints saved with their weights."""


class Tensor(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_HEADER = TypeAdapter(dict[str, Tensor])


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Tensor]
    total_bytes: int = 0
    """From the index, if the files themselves are not there."""
    files: tuple[Path, ...] = ()

    def weights(self, described: Section, is_quantised: bool) -> Weights | None:
        if not self.tensors:
            if is_quantised:
                return Weights(0, self.total_bytes) if self.total_bytes else None
            is_stated = described.dtype != "float32" or "float32" in map(
                str, described.values.values()
            )
            known = self.total_bytes and is_stated
            return Weights(self.total_bytes // BYTES[described.dtype]) if known else None
        tied = {**described.values, **described.text.values}.get("tie_word_embeddings")
        has_embedding = any("embed_tokens" in name or "wte" in name for name in self.tensors)
        values = packed = 0
        for name, tensor in self.tensors.items():
            if _NEVER_LOADED.search(name) or (tied and has_embedding and "lm_head.weight" in name):
                continue
            if tensor.dtype in _CONVERTED and not (is_quantised and _SCALES.search(name)):
                values += math.prod(tensor.shape)
            else:
                packed += max(0, tensor.data_offsets[1] - tensor.data_offsets[0])
        return Weights(values, packed)


def read_header(path: Path) -> dict[str, Tensor]:
    """torch's own format has none. A file that is not whole is refused."""
    cut = RequestError(f"{path} is cut short.", DOWNLOAD_AGAIN)
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise RequestError(
                f"{path} is a pointer of Git LFS, and not the weights.",
                "Run `git lfs pull` in that folder, or name the model on its hub.",
            )
        if path.suffix == ".bin":
            if not start or (start.startswith(b"PK") and not zipfile.is_zipfile(path)):
                raise cut
            return {}
        try:
            if (length := int.from_bytes(start, "little")) > _MAX_HEADER_BYTES:
                raise ValueError
            header = dict(json.loads(file.read(length)))
            header.pop("__metadata__", None)
            tensors = _HEADER.validate_python(header)
        except (TypeError, ValueError, RecursionError) as error:
            message = f"{path} does not start with a safetensors header."
            raise RequestError(message, DOWNLOAD_AGAIN) from error
        if any(file.tell() + t.data_offsets[1] > path.stat().st_size for t in tensors.values()):
            raise cut
    return tensors


def from_index(folder: Path) -> Checkpoint:
    index = config.read(folder / INDEX) if (folder / INDEX).is_file() else Section({})
    stated = (index.part("metadata") or Section({})).values.get("total_size")
    is_size = type(stated) in (int, float) and 0 < stated < 1 << 60  # type: ignore[operator]
    return Checkpoint({}, int(stated) if is_size else 0)  # type: ignore[arg-type]


def in_folder(folder: Path) -> Checkpoint:
    """It has all of the model's files, or none of them."""
    if not (paths := weight_files.find(folder)):
        return from_index(folder)
    return Checkpoint({k: v for p in paths for k, v in read_header(p).items()}, files=tuple(paths))
