"""Write the model `argv[1]` as GPTQ into the folder `argv[2]`, by rounding to the nearest value."""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

source, folder = map(Path, sys.argv[1:])
shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
config = json.loads((source / "config.json").read_bytes())
group = 64 if config["hidden_size"] % 128 else 128
tensors = {k: v for path in source.glob("*.safetensors") for k, v in load_file(path).items()}
for name in [name for name in tensors if name.endswith("_proj.weight")]:
    groups = tensors.pop(name).float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16().float()
    values = (groups / scales + 8).round().clamp(0, 15).int().view(len(groups), -1, 8)
    words = (values << torch.arange(0, 32, 4, dtype=torch.int32)).sum(2, dtype=torch.int32)
    zeros = torch.full((groups.shape[1], len(groups) // 8), 0x77777777, dtype=torch.int32)
    parts = {"qweight": words.t(), "scales": scales[..., 0].t().half(), "qzeros": zeros}
    tensors |= {name.removesuffix("weight") + k: v.contiguous() for k, v in parts.items()}
save_file(tensors, folder / "model.safetensors", {"format": "pt"})
gptq = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False}
(folder / "config.json").write_text(json.dumps(config | {"quantization_config": gptq}))
