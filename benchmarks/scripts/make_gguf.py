"""Write the model `argv[1]` as f16.gguf, q4_0.gguf and so on into the folder `argv[2]`.

The files have no vocabulary, since the benchmark passes numbers.
"""

import json
import sys
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
import numpy as np
from safetensors.numpy import load_file

source, folder = map(Path, sys.argv[1:])
config = json.loads((source / "config.json").read_bytes())
heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
experts = config.get("num_experts") or config.get("num_local_experts")
family, formats = ("qwen3moe", ["q4_0"]) if experts else ("llama", ["bf16", "q8_0", "q4_0"])
writer = gguf.GGUFWriter(folder / "f16.gguf", family)
if experts:
    writer.add_expert_count(experts)
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
writer.add_tokenizer_model("none")
writer.add_vocab_size(config["vocab_size"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads)
writer.add_head_count_kv(kv_heads)
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(float(config.get("rope_parameters", config)["rope_theta"]))
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
tensors = {k: v for path in source.glob("*.safetensors") for k, v in load_file(path).items()}
for first in [name for name in tensors if ".experts.0." in name]:
    each = [tensors.pop(first.replace("experts.0.", f"experts.{n}.")) for n in range(experts)]
    tensors[first.replace("experts.0.", "experts.")] = np.stack(each)
for name in list(tensors):
    values, layer = tensors.pop(name), name.split(".")[-2]
    # In a Llama, llama.cpp rotates neighbours, and transformers rotates the halves of a head.
    if not experts and (count := {"q_proj": heads, "k_proj": kv_heads}.get(layer)):
        halves = values.reshape(count, 2, -1, values.shape[1])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    stored = values.astype("float16" if values.ndim > 1 and layer != "gate" else "float32")
    writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()

for name in formats:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name.upper()}")
    files = (bytes(folder / f"{each}.gguf") for each in ("f16", name))
    if llama_cpp.llama_model_quantize(*files, options):
        sys.exit(f"llama.cpp could not write {name}.")
if experts:  # no engine runs it, and it is large
    (folder / "f16.gguf").unlink()
