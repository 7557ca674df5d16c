"""Runs in a real prefix: saves a tiny model for each family's format, and prints its parsers."""

import json
import runpy
import sys
from pathlib import Path

from forge_checkpoints import make_model, make_processor

TURNS = """\
{%- if tools %}<|system|>{{ tools | map(attribute='function.name') | join(' ') }}</s>{% endif %}
{%- for m in messages %}<|{{ m.role }}|>
{%- if m.role == 'assistant' %}THOUGHT{% endif %}{{ m.content or '' }}
{%- for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>START{% endif %}"""
JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
HERMES = {"CALL": f"<tool_call>\n{JSON}\n</tool_call>"}
EACH = "{% for k, v in f.arguments.items() %}"
THOUGHT = {"THOUGHT": "<think>{{ m.reasoning_content or '' }}</think>"}
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
FAMILIES = {
    "qwen3": HERMES | THOUGHT | {"START": SWITCH},
    "qwen3-instruct": HERMES | THOUGHT,
    "qwen3-coder": {
        "CALL": "<tool_call>\n<function={{ f.name }}>\n"
        + EACH
        + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    },
    "mistral": {"CALL": "[TOOL_CALLS] [" + JSON + "]"},
    "glm": THOUGHT
    | {
        "CALL": "<tool_call>{{ f.name }}"
        + EACH
        + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
        "START": "{{ '</think>' if enable_thinking is false else '<think>' }}",
    },
    "deepseek-r1": {"START": "<think>"},
    "llama": {"CALL": JSON.replace('"arguments"', '"parameters"')},
    "unheard-of": {"CALL": "@@{{ f.name }}@@{{ f.arguments | tojson }}"},
}
SPECIAL = ["<|system|>", "<|user|>", "<|assistant|>", "[TOOL_CALLS]"]
TAGS = [f"<{end}{tag}>" for tag in ("think", "tool_call") for end in ("", "/")]

choose, found = runpy.run_path(sys.argv[1])["choose"], {}
for name, parts in FAMILIES.items():
    tokenizer = make_processor("generate", None)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = TURNS
    for part in ("THOUGHT", "START", "CALL"):
        text = parts.get(part, "")
        tokenizer.chat_template = tokenizer.chat_template.replace(part, "{{ '' }}" + text, 1)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    make_model("LlamaForCausalLM", json.loads(sys.argv[2]) | sizes, Path(name))
    tokenizer.save_pretrained(name)
    answer = choose([name])
    found[name] = [answer[key] for key in ("tools", "reasoning", "lossy")]
Path("parsers.json").write_text(json.dumps(found))
