"""Seeded conversations, and what must hold for them on any template."""

import json
import random

import msgspec

from baton_gateway.api.conversation import Conversation
from baton_gateway.api.messages import Message
from baton_gateway.api.tools import Tool
from baton_gateway.parsers.pieces import Arguments, Call, Reasoning

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "on": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "nested": {"type": "object"},
    "code": {"$ref": "#/$defs/Code"},
}
SCHEMAS = {
    "f": {"type": "object", "properties": PROPERTIES, "$defs": {"Code": {"enum": ["1", "2"]}}},
    "g": None,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
INCOMPLETE = {"incomplete": True}
GO = [{"role": "user", "content": "Go"}]


def conversation(messages=GO, tools=TOOLS, **fields):
    messages, tools = msgspec.convert(messages, list[Message]), msgspec.convert(tools, list[Tool])
    return Conversation(messages=messages, tools=tools, **{"tool_choice": "auto"} | fields)


def parse(turn, chunks, cut_at=None, stop_string=None):
    """The reasoning, the content, and each call's name and the text of its arguments.

    `cut_at` is a last chunk, after which the length limit falls.
    """
    parser, reasoning, content, calls = turn.new_parser(), "", "", []
    pieces = [piece for chunk in chunks for piece in parser.push(chunk)]
    for piece in pieces + parser.push(cut_at or "", "stop" if cut_at is None else "length", stop_string):
        assert piece not in ("", Reasoning(""), Arguments(""))
        match piece:
            case Reasoning(text):
                reasoning += text
            case Call(name):
                calls.append((name, ""))
            case Arguments(text):
                calls[-1] = (calls[-1][0], calls[-1][1] + text)
            case _:
                content += piece
    return reasoning, content, calls


def parse_at_every_split(turn, text):
    """Likewise, with the arguments read."""
    reasoning, content, calls = whole = parse(turn, [text])
    assert parse(turn, text) == whole
    for cut in range(len(text)):
        assert parse(turn, [text[:cut], text[cut:]]) == whole, cut
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def random_arguments(draw):
    def words():
        return "".join(draw.choices('ab7 é"\\{}<\n', k=draw.randrange(8)))

    values = {
        "text": words(),
        "count": draw.randrange(-99, 99),
        "on": draw.random() < 0.5,
        "note": draw.choice([None, "x"]),
        "nested": {"k": [words(), 1.5, True], "deep": {}},
    }
    return {key: value for key, value in values.items() if draw.random() < 0.6}


def random_chat(draw):
    """Messages, tools, and the words that the prompt must hold."""
    words = []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    def call(number):
        arguments = draw.choice(
            [lambda: json.dumps({"text": word()}), lambda: '{"on": ' + word(), lambda: "null"]
        )
        return {"id": f"call_{len(words)}_{number}", "function": {"name": word(), "arguments": arguments()}}

    messages = [{"role": "system", "content": word()} for _ in range(draw.choice([0, 0, 1, 1, 2]))]
    for _ in range(draw.randint(1, 5)):
        kind = draw.choice(["user", "user", "assistant", "calls", "calls", "developer", "refusal", "silence"])
        if kind == "calls":
            calls = [call(number) for number in range(draw.randint(1, 3))]
            said = {
                "content": word() if draw.random() < 0.5 else None,
                "reasoning": draw.choice([None, "Hm."]),
            }
            messages.append({"role": "assistant", "tool_calls": calls} | said)
            for one in draw.sample(calls, len(calls) if draw.random() < 0.9 else 0):
                content = word() if draw.random() < 0.8 else None
                messages.append({"role": "tool", "tool_call_id": one["id"], "content": content})
        elif kind in ("refusal", "silence"):
            messages.append({"role": "assistant", "refusal": word() if kind == "refusal" else None})
        else:
            messages.append({"role": kind, "content": word()})
    if not words or draw.random() < 0.5:
        messages.append({"role": "user", "content": word()})
    functions = [
        {"name": word()}
        | ({"description": word(), "parameters": SCHEMAS["f"]} if draw.random() < 0.7 else {})
        for _ in range(draw.randrange(3))
    ]
    return messages, [{"type": "function", "function": function} for function in functions], words


def check_nothing_is_left_out(model, seeds):
    for seed in seeds:
        messages, tools, words = random_chat(random.Random(seed))
        prompt = conversation(messages, tools).render(model)
        assert [word for word in words if word not in prompt] == [], (seed, prompt)
        assert "zq" not in prompt


FRAGMENTS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "g"}', '{"name": "f", "arguments": {',
    "{", "}", '"', "[", "]", ",", "\\", "\n", " ", ";", ":", "a", "<", "f", "<function=f>", "</function>",
    "<parameter=text>", "</parameter>", "<minimax:tool_call>", '<invoke name="f">', "</invoke>",
    '<parameter name="count">', "<arg_key>text</arg_key>", "<arg_value>", "</arg_value>", "[TOOL_CALLS]",
    "[ARGS]", "<|tool_call|>", "<|tool_call>call:f{", '<|"|>', "<|channel|>", "analysis", "<|message|>",
    "<|end|>", " to=functions.f", "'", "(", ")", "\\ud83d", "<|channel>", "<channel|>", "```",
]  # fmt: skip


def random_reply(model, draw):
    """Calls as the model would write them, which may be cut short, and have nonsense in them."""
    calls = [("f", random_arguments(draw)) for _ in range(draw.randrange(3))]
    text = draw.choice(["", "Yes. "]) + (model.tool_format.write(calls) if calls else "")
    for _ in range(draw.choice([0, 0, 1, 3, 8])):
        place = draw.randint(0, len(text))
        text = text[:place] + draw.choice(FRAGMENTS) + text[place:]
    return text[: draw.randint(0, len(text))] if draw.random() < 0.3 else text


def check_replies_are_taken_back(model, seeds):
    turn = conversation().next_turn(model)
    for seed in seeds:
        text = random_reply(model, random.Random(seed))
        reasoning, content, calls = parse(turn, [text])
        assert parse(turn, text) == (reasoning, content, calls), text
        assert all(msgspec.json.decode(arguments, type=dict) is not None for _, arguments in calls), text
        calls = [
            {"id": f"call_{number:024}", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ]
        reply = {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls}
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "Next"} for call in calls]
        later = [*GO, reply, *(results or [{"role": "user", "content": "Next"}])]
        assert conversation(later).next_turn(model).text.count("Next") == max(len(calls), 1), text


def check_written_calls_are_read_back(model, seeds, ends_of_turn):
    """What the template prints for a reply is what the model has learnt to write."""
    variables, tools = {"enable_thinking": True}, TOOLS[:1]
    render, turn = (
        model.template.render,
        conversation(GO, tools, variables=variables).next_turn(model),
    )
    for seed in seeds:
        draw = random.Random(seed)
        many = model.tool_format.between is not None and model.tool_format.openings
        calls = [("f", random_arguments(draw)) for _ in range(draw.randint(1, 2 if many else 1))]
        listed = [
            {"id": "123456789", "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
        reasoning = "Let me see." if model.reasoning and turn.new_parser().thinking | (seed % 2) else ""
        reply = {"role": "assistant", "content": "", "tool_calls": listed, "reasoning_content": reasoning}
        text = render([*GO, reply], tools, variables, add_generation_prompt=False).rstrip()
        assert text.startswith(turn.text), text
        written = text.removeprefix(turn.text)
        for end in ends_of_turn:
            written = written.removesuffix(end)
        assert parse_at_every_split(turn, written) == (reasoning * (reasoning in written), "", calls), written
