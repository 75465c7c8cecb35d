"""Small chat templates. Each writes one family's format, and has the habits that its published one has."""

import json
import shutil

import tokenizers

END = "<|im_end|>"
ALTERNATE = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Alternate') }}{% endif %}"
    "{% endfor %}"
)
RAW_OR_JSON = "{{ v if v is string else v | tojson }}"


def template(
    call, *, calls="EACH", think=("<think>", "</think>"), before="", content="{{ m.content }}", hint=""
):
    """`call` writes the function `f`, and `calls` goes around all of a message's."""
    each = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    thought = (
        "{% if m.reasoning_content %}" + "{{ m.reasoning_content }}".join(think) + "{% endif %}"
        if think
        else ""
    )
    return (
        before
        + "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}{# " + hint + " #}"
        + "{% for m in messages %}<|im_start|>{{ m.role }}:" + thought + content
        + "{% if m.tool_calls %}" + calls.replace("EACH", each) + "{% endif %}" + END + "{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )  # fmt: skip


def parameters(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


COMMA = "{{ '' if loop.last else ', ' }}"
GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for one in v %}{{ value(one) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
CALLS, CALL, SEPARATOR, CALL_END, CALLS_END = DEEPSEEK = [
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
]
NINE = "{% if (ID or '') | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"

# By the name of the format, and for its versions a suffix.
TEMPLATES = {
    "hermes": template("{{ '\n' }}<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "smollm2": template("{{ f | tojson }}" + COMMA, calls="<tool_call>[EACH]</tool_call>", think=None),
    "granite": template(
        "{{ f | tojson }}" + COMMA,
        calls="<|tool_call|>[EACH]",
        think=("Here is my thought process: ", " Here is my response: "),
    ),
    "llama3_json": template(
        "{% if not loop.first %}{{ raise_exception('One call at a time') }}{% endif %}"
        "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        content="{{ '' if m.tool_calls else m.content }}",
        think=None,
        hint="ipython",
    ),
    "minimax_m2": template(
        '<invoke name="{{ f.name }}">\n'
        + parameters('<parameter name="{{ k }}">' + RAW_OR_JSON + "</parameter>\n")
        + "</invoke>\n",
        calls="<minimax:tool_call>\nEACH</minimax:tool_call>",
    ),
    "qwen3_xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + parameters("<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "glm45": template(
        "<tool_call>{{ f.name }}\n"
        + parameters("<arg_key>{{ k }}</arg_key>\n<arg_value>" + RAW_OR_JSON + "</arg_value>\n")
        + "</tool_call>"
    ),
    "glm47": template(
        "<tool_call>{{ f.name }}"
        + parameters("<arg_key>{{ k }}</arg_key><arg_value>" + RAW_OR_JSON + "</arg_value>")
        + "</tool_call>"
    ),
    "mistral": template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        think=("[THINK]", "[/THINK]"),
        before=ALTERNATE,
        content="{{ m.content if m.content or m.tool_calls else raise_exception('It is empty') }}",
    ),
    "mistral list": template(
        NINE.replace("ID", "c.id") + "{{ dict(f, id=c.id) | tojson }}" + COMMA,
        calls="[TOOL_CALLS] [EACH]",
        think=None,
        before=ALTERNATE,
        content="{% if m.role == 'tool' %}" + NINE.replace("ID", "m.tool_call_id") + "{% endif %}"
        "{{ '' if m.tool_calls or (m.role == 'system' and messages[-1].role != 'user') else m.content }}",
    ),
    "deepseek_v31": template(
        f"{CALL}{{{{ f.name }}}}{SEPARATOR}{{{{ f.arguments | tojson }}}}{CALL_END}",
        calls=f"{CALLS}EACH{CALLS_END}",
    ),
    "deepseek_v3": template(
        CALL
        + "{{ c['type'] + '"
        + SEPARATOR
        + "' + f.name }}\n```json\n{{ f.arguments | tojson }}\n```"
        + CALL_END,
        calls=f"{CALLS}EACH{CALLS_END}",
    ),
    "nemotron_json": template("{{ f | tojson }}" + COMMA, calls="<TOOLCALL>[EACH]</TOOLCALL>"),
    "lfm2": template(
        "{{ f.name }}("
        + parameters("{{ k }}={{ v | tojson if v is string or v is mapping else v }}" + COMMA)
        + ")"
        + COMMA,
        calls="<|tool_call_start|>[EACH]<|tool_call_end|>",
        hint='"List of tools: ',
    ),
    "gemma4": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        think=("<|channel>thought\n", "\n<channel|>"),
        before=GEMMA_VALUE,
    ),
    "openai": template(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}{% endif %}",
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        before="{% for tool in tools or [] %}{{ '// ' + tool.function.description }}{% endfor %}",
        content="{% if not m.tool_calls and (loop.first or m.role != 'system') %}"
        "<|channel|>final<|message|>{{ m.content }}{% endif %}",
    ),
}

_SAY = "<|im_start|>{{ m.role }}:{{ m.content }}" + END
_ASK = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
_ONLY_TURNS = "{% for m in messages if m.role in ('user', 'assistant') %}" + _SAY + "{% endfor %}" + _ASK
# These teach no format.
FORGETFUL = {
    "no tools": "{% for m in messages %}" + _SAY + "{% endfor %}" + _ASK,
    "no system": _ONLY_TURNS,
    "strict turns": ALTERNATE + _ONLY_TURNS,
    "no past calls": "{{ tools | tojson }} <tool_call>{% for m in messages %}" + _SAY + "{% endfor %}" + _ASK,
}

SPECIAL = [
    "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call>", "<tool_call|>", '<|"|>',
    "<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>",
    "<|call|>", "<arg_value>", "</arg_value>", "<|tool_call_start|>", "<|tool_call_end|>",
]  # fmt: skip
ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>", *DEEPSEEK]


def write_tokenizer(folder, smollm=None):
    """With every format's tokens, added to SmolLM2's or to bytes alone."""
    if smollm:
        shutil.copyfile(smollm / "tokenizer_config.json", folder / "tokenizer_config.json")
        backend = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    else:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, [])
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        named = {"bos_token": "<|im_start|>", "eos_token": END}
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(ORDINARY)
    backend.save(str(folder / "tokenizer.json"))
    return folder
