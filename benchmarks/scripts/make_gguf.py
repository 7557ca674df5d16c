"""Write the Llama `argv[1]` as f16.gguf and q4_0.gguf into the folder `argv[2]`.

The files have no vocabulary, since the benchmark passes numbers.
"""

import json
import sys
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
from safetensors.numpy import load_file

source, folder = map(Path, sys.argv[1:])
config = json.loads((source / "config.json").read_bytes())
heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
writer = gguf.GGUFWriter(folder / "f16.gguf", "llama")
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
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for path in source.glob("*.safetensors"):
    for name, values in load_file(path).items():
        # llama.cpp rotates neighbours, and transformers rotates the halves of a head.
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            halves = values.reshape(count, 2, -1, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = values.astype("float16" if values.ndim == 2 else "float32")
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()

options = llama_cpp.llama_model_quantize_default_params()
options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
files = (bytes(folder / name) for name in ("f16.gguf", "q4_0.gguf"))
sys.exit(llama_cpp.llama_model_quantize(*files, options))
