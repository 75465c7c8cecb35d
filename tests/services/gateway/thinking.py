"""The text files of a model that is like Qwen3: tags are added tokens, and there are two EOS ids."""

import json
import shutil

import tokenizers

OPEN, CLOSE = 49_152, 49_153
EOS = [2, 0]

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }} goes in <tool_call>\n{% endfor %}"
    "{% for message in messages %}{{ message | tojson }}\n{% endfor %}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


def write(folder, smollm):
    shutil.copyfile(smollm / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    defaults = {"eos_token_id": EOS, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder
