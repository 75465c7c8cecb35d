"""A checkpoint whose weights hold a script, so that an unchanged Baton gives an agent the replies it needs.

The chat template ends the prompt with a cue token, chosen by a phrase in the last message. The output head
maps that cue to a token that spells a sentence, that to one that spells a whole tool call, and that to EOS.
The other weights are random, so every log-probability still depends on the whole context.
"""

import json
from itertools import pairwise

import tokenizers
import torch
from safetensors.torch import load_file, save_file

from benchmarks.testbed import checkpoints

CONTEXT = 14_336
TASK = "Find the password."
LONG_TASK = "Read the whole of long.txt."
PASSWORD = "swordfish"
ANSWER = f"The password is {PASSWORD}."
SUMMARY = "So far nothing was found."
AFTER_SUMMARY = "Then I give up."


def _call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The first phrase that the last message holds decides the reply.
SCRIPT = {
    SUMMARY: [AFTER_SUMMARY],
    "summary": [SUMMARY],
    LONG_TASK: ["This will be long.\n", _call("exec_command", cmd="cat long.txt")],
    TASK: ["First the goal.\n", _call("get_goal")],
    "goal": ["Now the logo.\n", _call("view_image", path="logo.png")],
    "An image was left out": ["I cannot see it.\n", _call("exec_command", cmd="cat notes.txt")],
    PASSWORD: [ANSWER],
    "": ["I have no script for this."],
}

_TEMPLATE = """\
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- if loop.first and tools %}{% for tool in tools %}
{{ tool | tojson }}{% endfor %}
A call goes in <tool_call>.
{%- endif %}
{%- for call in message.tool_calls or [] %}
<tool_call>
{{ call.function | tojson }}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% for phrase, cue in CUES if phrase in messages[-1].content %}{{ cue if loop.first }}{% endfor %}"""


def write(folder, smollm):
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    chains = [[f"<cue {number}>", *reply, "<|im_end|>"] for number, reply in enumerate(SCRIPT.values())]
    tokenizer.add_tokens([token for chain in chains for token in chain[:-1]])
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": CONTEXT}
    checkpoints.write(folder, "llama", tokenizer=smollm, tie_word_embeddings=False, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    cues = [[phrase, chain[0]] for phrase, chain in zip(SCRIPT, chains, strict=True)]
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("CUES", json.dumps(cues)))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "do_sample": False}))

    weights = load_file(folder / "model.safetensors")
    steps = [map(tokenizer.token_to_id, pair) for chain in chains for pair in pairwise(chain)]
    for channel, (token, following) in enumerate(steps):  # each step has a channel of the residual to itself
        weights["model.embed_tokens.weight"][token, channel] = 300
        weights["lm_head.weight"][following, channel] = 10
    weights["model.norm.weight"] = torch.ones_like(weights["model.norm.weight"])
    save_file(weights, folder / "model.safetensors")
    return folder
