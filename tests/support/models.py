"""Models that are only a config.json, and safetensors files that have a header and take no disk."""

import json
import math
import os
from pathlib import Path

import tomli

from vllm_forge.wheels.manifest import Ability

ARCHITECTURES = tomli.loads((Path(__file__).parents[1] / "data/architectures.toml").read_text())
CONFIGS = {
    name: row["config"] | dict.fromkeys(row.get("nulls", ())) for name, row in ARCHITECTURES.items()
}
LLAMA_8B = CONFIGS["llama-3-8b"]
SMALL = LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 9}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
_FORMATS = "w8a8 awq gptq auto-round fp8 fp8-blocks mxfp4 nvfp4 four-bit-experts other-experts"
TUNED = {
    name: Ability(
        kind="feature" if name == "quantize" else "format",
        title=name,
        runs=True,
        dtypes=("float16", "bfloat16"),
        cpu_flags=(),
        reason="the kernels take only 16-bit inputs",
    )
    for name in ("quantize", *_FORMATS.split())
}
"""The rows of a wheel's table that the tuning turns to yes."""
_BYTES = {"F32": 4, "I32": 4, "I64": 8, "BF16": 2, "F16": 2}


def folder(config, name="model"):
    Path(name).mkdir(exist_ok=True)
    Path(name, "config.json").write_text(json.dumps(config))
    return Path(name)


def header(path, tensors):
    rows, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _BYTES[dtype]
        rows[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(rows).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
