"""A call that a model's slip damages is still the same call, and text that mentions a tag stays text."""

import json
import random
import re

import pytest

from tests.services.gateway.chats import GO, INCOMPLETE, SCHEMAS, conversation, parse, random_arguments
from tests.services.gateway.scripted import events_of
from tests.services.gateway.templates import TEMPLATES

SEEDS = range(3)
WITHOUT_REASONING = ("smollm2", "llama3_json", "mistral list")


def parse_however_split(turn, text, draw):
    """Parse whole, one character at a time, which waits at every point, and in pieces of random lengths."""
    reasoning, content, calls = whole = parse(turn, [text])
    cuts = sorted(draw.choices(range(len(text)), k=4))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(turn, text) == parse(turn, pieces) == whole, text
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def written_call(form, arguments):
    text = form.write([("f", arguments)])
    if "gemma4" in form.names:  # `write` gives the JSON that a grammar makes the model write
        text = text.replace('"hall"', '<|"|>hall<|"|>').replace('"text"', "text").replace('"count"', "count")
    return text


def replace_last(text, old, new):
    before, found, after = text.rpartition(old)
    return before + new + after if found else text


def slips(form, text):
    """Each way to damage a call, by name. One that does not apply to a format leaves the text as it is."""
    opening, closing = "".join(form.openings[:1]), form.closing
    yield "two openings", opening + text
    yield "two closings", text + closing
    yield "no closing", text.removesuffix(closing)
    yield "another spelling of the name", re.sub(r"(?<![\w.])f\b", "functions.F", text, count=1)
    if form.unopened or form.allows_bare:
        yield "no opening", text.removeprefix(opening).lstrip()
    if form.last == "]":
        yield "no list", replace_last(text.replace(f"{opening}[", opening), "]", "")
        yield "no end of the list", replace_last(text, "]", "")
    if tags := form.parameter:
        end_of_call = form.ends[0]
        yield "a value is not closed", text.replace(tags.closing, "", 1)
        yield "the last value is not closed", replace_last(text, tags.closing, "")
        yield "no value is closed", text.replace(tags.closing, "")
        yield "the call is not closed", text.replace(end_of_call, "")
        yield (
            "only the outer closing",
            replace_last(text, tags.closing + tags.gap, "").replace("</function>", ""),
        )
        yield "a quoted key", text.replace("=count>", '="count">').replace('name="count"', "name=count")
        yield "a missing bracket in a value", text.replace('"deep": {}}', '"deep": {}')
        return
    bracket = ")" if "lfm2" in form.names else "}"
    yield "a bracket too few", replace_last(text, bracket, "")
    yield "a bracket too many", replace_last(text, bracket, bracket * 2)
    yield "a trailing comma", text.replace(f"3{bracket}", f"3,{bracket}")
    yield "a missing comma", re.sub(r'(hall(?:"|<\|"\|>)), (?=")', r"\1 ", text)
    yield "single quotes", re.sub('"(hall|text|name|f|arguments)"', r"'\1'", text)
    yield "keys without quotes", re.sub('"(text|count|arguments)":', r"\1:", text)
    yield "Python's words", text.replace("true", "True").replace("null", "None")
    yield "a raw line break", re.sub(r"(?<!\\)((?:\\\\)*)\\n", "\\1\n", text)
    if '"arguments"' in text:
        call = re.search(r'\{"name": "f", "arguments": (.*)\}', text)
        yield "arguments in a string", text.replace(call[1], json.dumps(call[1]))
        yield "arguments beside the name", text.replace(call[0], '{"name": "f", ' + call[1][1:])
        yield "OpenAI's shape", text.replace(call[0], f'{{"type": "function", "function": {call[0]}}}')
        yield "a code fence", f"{opening}\n```json\n{call[0]}\n```\n{closing}"


def drawn_arguments(draw):
    others = {key: value for key, value in random_arguments(draw).items() if key not in ("text", "count")}
    return {"text": "hall", **others, "count": 3}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_damaged_call_is_the_same_call(speaking, name):
    model = speaking(name)
    turn = conversation().next_turn(model)
    for seed in SEEDS:
        draw = random.Random(f"{name}{seed}")
        arguments = drawn_arguments(draw)
        text = written_call(model.tool_format, arguments)
        for slip, damaged in slips(model.tool_format, text):
            if damaged != text:
                assert parse_however_split(turn, damaged, draw) == ("", "", [("f", arguments)]), (
                    slip,
                    damaged,
                )


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in WITHOUT_REASONING])
def test_slips_in_the_reasonings_tags_lose_no_call(speaking, name):
    model, draw = speaking(name), random.Random(name)
    form = model.reasoning
    turn, arguments = conversation().next_turn(model), drawn_arguments(draw)
    call, opening, closing = written_call(model.tool_format, arguments), form.opening, form.closing
    for text in (
        f"{opening}So{call}",
        f"{opening}So\n{call}\n",
        f"{opening}{opening}So{closing}{form.after}{call}",
        f"{opening}So{closing}{closing}{form.after}{call}",
    ):
        assert parse_however_split(turn, text, draw) == ("So", "", [("f", arguments)]), text
    if model.tool_format.openings:
        draft = f"I could write {call} but no."
        assert parse_however_split(turn, f"{opening}{draft}", draw) == (draft, "", [])
        assert parse_however_split(turn, f"{opening}{call}{closing}Yes", draw) == (call, "Yes", [])
        assert parse_however_split(turn, f"{opening}{draft}{call}", draw) == (draft, "", [("f", arguments)])


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_that_mentions_tags_stays_text(speaking, name):
    model, draw = speaking(name), random.Random(name)
    turn, form = conversation().next_turn(model), model.tool_format
    markup = (
        f"{form.markers} {model.reasoning.markers if model.reasoning else ''} <function=f> <parameter=text>"
    )
    tags = sorted(set(re.findall(r"<[^<>]+>|\[/?[A-Z_]+\]", markup)) - {"<|end|>", "<|call|>"})
    sentences = [
        "Write {} and {} first.",
        "Put {} before {{braces}}, and {} before (these).",
        "It has `{}`, not `{}`.\n",
        'Split at "{}" or ({})\nf is a tool. ',
    ]
    for _ in range(12):
        text = "".join(draw.choice(sentences).format(*draw.choices(tags, k=2)) for _ in range(2))
        assert parse_however_split(turn, text, draw) == ("", text, [])
    inner = written_call(form, {"text": "hall"}).removeprefix("".join(form.openings[:1]))
    example = f"For example:\n```\n{inner.removesuffix(form.closing).strip()}\n```\nThat is all."
    assert parse_however_split(turn, example, draw) == ("", example, [])


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_argument_may_hold_the_formats_own_tags(speaking, name):
    model, draw = speaking(name), random.Random(name)
    turn, form = conversation().next_turn(model), model.tool_format
    tags = [*form.ends, "</think>", "<parameter=text>\n", "<parameter=other>\n", "<arg_key>", '"', "}"]
    for _ in SEEDS:
        arguments = {"text": "".join(f"{tag} a\n" for tag in draw.choices(tags, k=4)), "count": 3}
        assert parse_however_split(turn, form.write([("f", arguments)]), draw) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (r'{"text": "a\d \u12 it\'s\t"}', {"text": "a\\d \\u12 it's\t"}),
        (r'{"text": "\ud83d\ude00 \ud83d \u00e9"}', {"text": "😀 \ufffd é"}),
        ('{"text": "print("a", "b")", "on": true}', {"text": 'print("a", "b")', "on": True}),
        ('{"text": "{"a": "b"}"}', {"text": '{"a": "b"}'}),
        ('{"text": the hall, "count": 1 "on": [1, 2,]}', {"text": "the hall", "count": 1, "on": [1, 2]}),
        ('{"nested": {"k": [1}, "count": [1}', {"nested": {"k": [1], "count": [1]}}),
        ('{"count": 1,000}', {"count": INCOMPLETE}),
        ('{"text": "a", "count": }', {"text": "a", "count": INCOMPLETE}),
        ('{"text": "5" nail"}', {"text": INCOMPLETE}),
        ("{...}", INCOMPLETE),
    ],
)
def test_json_is_mended_where_its_meaning_is_plain_and_marked_elsewhere(speaking, written, expected):
    turn = conversation().next_turn(speaking("mistral"))
    assert parse_however_split(turn, f"[TOOL_CALLS]f[ARGS]{written}", random.Random(0))[2] == [
        ("f", expected)
    ]


G = [("g", {})]
BARE = "<function=g>\n</function>"
TWO_CALLS = "<tool_call>g</tool_call>\n<tool_call>g</tool_call>"
HARMONY = "<|channel|>analysis<|message|>So<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("gemma4", "<|channel><|channel>thought\nSo<channel|>Yes", ("So", "Yes", [])),
        ("gemma4", "<|channel>thought\n<|channel>So<channel|>Yes<channel|>", ("So", "Yes", [])),
        ("gemma4", "Yes<|channel>thought\nSo<channel|><channel|>!", ("So", "Yes!", [])),
        ("gemma4", "<|tool_call>f{'a-b':hall<|\"|>}", ("", "", [("f", {"a-b": "hall"})])),
        ("qwen3_xml", f"Wait.\n{BARE}\n</tool_call>\n<tool_call>\n{BARE}\n{BARE}", ("", "Wait.", G * 3)),
        ("qwen3_xml", f"Wait.\n{BARE}", ("", "Wait.", G)),
        ("qwen3_xml", f"Write {BARE}", ("", f"Write {BARE}", [])),
        ("qwen3_xml", f"<think>So\n{BARE}\n</tool_call>", ("So", "", G)),
        ("qwen3_xml", "<function=h></function></tool_call>", ("", "<function=h></function></tool_call>", [])),
        ("qwen3_xml", "<tool_call><function=h></function></tool_call>", ("", "", [("h", {})])),
        (
            "qwen3_xml",
            f"<function=f><parameter=text> is one.\n<tool_call>\n{BARE}\n</tool_call>",
            ("", "<function=f><parameter=text> is one.", G),
        ),
        ("glm47", '<tool_call>{"name": "g"}</tool_call>', ("", "", G)),
        ("hermes", '<tool_call>{"name": "f",', ("", '<tool_call>{"name": "f",', [])),
        (
            "glm47",
            f"<tool_call>f<arg_key>text</arg_key><arg_value>{TWO_CALLS}</arg_value></tool_call>",
            ("", "", [("f", {"text": TWO_CALLS})]),
        ),
        ("lfm2", "<|tool_call_start|>[f(text='print('a')')]", ("", "", [("f", {"text": "print('a')"})])),
        ("lfm2", '<|tool_call_start|>[{"name": "g"}]<|tool_call_end|>', ("", "", G)),
        ("openai", f"{HARMONY}<|channel|>commentary to=functions.g json{{}}", ("So", "", G)),
        ("openai", f"{HARMONY}<|channel|>commentary to=functions.g<|message|>", ("So", "", G)),
        (
            "openai",
            f"{HARMONY}<|channel|>commentary to=assistant<|channel|>final<|message|>Yes",
            ("So", "Yes", []),
        ),
        ("openai", f"{HARMONY} to=python<|channel|>commentary<|message|> 1 + 1", ("So 1 + 1", "", [])),
        ("openai", "<|channel|>analysis<|message|>So<|channel|>final<|message|>Yes", ("So", "Yes", [])),
    ],
)
def test_the_slips_of_one_format(speaking, name, written, expected):
    assert (
        parse_however_split(conversation().next_turn(speaking(name)), written, random.Random(0)) == expected
    )


def offering(schema, **fields):
    return [
        {"type": "function", "function": {"name": "f", "description": "d", "parameters": schema} | fields}
    ]


def test_plain_text_for_a_tool_with_one_string_is_its_value(speaking):
    turn = conversation(tools=offering({"properties": {"input": {"type": "string"}}})).next_turn(
        speaking("openai")
    )
    written = "<|channel|>commentary to=functions.f<|message|>*** Begin\n"
    assert parse_however_split(turn, written, random.Random(0)) == ("", "", [("f", {"input": "*** Begin\n"})])


def test_a_strict_tool_is_called_only_where_its_grammar_applies(speaking):
    turn = conversation(tools=offering(SCHEMAS["f"], strict=True)).next_turn(speaking("qwen3_xml"))
    written = "<function=f>\n<parameter=count>\nmany\n</parameter>\n</function>\n</tool_call>"
    assert parse(turn, written) == ("", written, [])


def test_a_long_call_that_arrives_whole_is_a_few_pieces(speaking):
    model = speaking("hermes")
    written = model.tool_format.write([("f", {"text": 'é"\x01\n' * 1000})])
    assert len(conversation().next_turn(model).new_parser().push(written, "stop")) == 2


def arguments_on_every_route(gateway, max_tokens):
    """The arguments of a reply's only call, from each API, whole and streamed."""
    tool = {"name": "f", "parameters": SCHEMAS["f"]}
    asked = {
        "chat/completions": {"messages": GO, "tools": offering(SCHEMAS["f"]), "max_tokens": max_tokens},
        "responses": {"input": "Go", "tools": [tool | {"type": "function"}], "max_output_tokens": max_tokens},
        "messages": {
            "messages": GO,
            "tools": [{"name": "f", "input_schema": SCHEMAS["f"]}],
            "max_tokens": max_tokens,
        },
    }
    chat, response, message = (
        gateway.http.post(f"/v1/{path}", json=body).json() for path, body in asked.items()
    )
    chunks, events, blocks = (
        events_of(gateway.http.post(f"/v1/{path}", json=body | {"stream": True}))
        for path, body in asked.items()
    )
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    texts = [
        chat["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"],
        response["output"][-1]["arguments"],
        "".join(call["function"]["arguments"] for call in calls),
        "".join(event["delta"] for event in events if event["type"].endswith("arguments.delta")),
        "".join(event.get("delta", {}).get("partial_json", "") for event in blocks),
    ]
    return [*map(json.loads, texts), message["content"][-1]["input"]]


@pytest.mark.parametrize(
    ("written", "is_cut", "expected"),
    [
        ("<think>So<tool_call>{name: 'f', arguments: {'text': 'a\nb',}", False, {"text": "a\nb"}),
        (
            '<tool_call>{"name": "f", "arguments": {"on": true, "text": "rm -r /',
            True,
            {"on": True, "text": INCOMPLETE},
        ),
    ],
)
def test_every_api_gives_the_same_valid_arguments(thinking_parrot, written, is_cut, expected):
    num_tokens = len(thinking_parrot.will_say(written))
    assert arguments_on_every_route(thinking_parrot, num_tokens - is_cut) == [expected] * 6
