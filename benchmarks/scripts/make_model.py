"""Write a model of Llama 3.2 1B's shape, with seeded random weights, into the folder `argv[1]`.

Run it with the Python of an installation.
"""

import sys

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 128256
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

config = transformers.LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
    bos_token_id=VOCABULARY - 1,
    eos_token_id=VOCABULARY - 1,
)
torch.manual_seed(0)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
    sys.argv[1]
)

# Text is read byte by byte. The other tokens exist so that every reply has text.
letters = sorted(pre_tokenizers.ByteLevel.alphabet())
words = [*letters, *(f"w{n}" for n in range(VOCABULARY - len(letters) - 1)), "</s>"]
tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = decoders.ByteLevel()
transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizer, eos_token="</s>", chat_template=CHAT
).save_pretrained(sys.argv[1])
