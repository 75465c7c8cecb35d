import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_gateway.parsers.formats import TOOL_FORMATS, detect_tool_format
from baton_gateway.parsers.pieces import FirstCallOnly, Reasoning, ToolCall
from baton_gateway.parsers.reasoning import ReasoningParser, thinking_after
from baton_gateway.settings import GatewaySettings
from baton_gateway.text.template import ChatTemplate

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "nested": {"type": "object"},
    "code": {"$ref": "#/$defs/Code"},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"Code": {"enum": ["1", "2"]}}}, "g": {}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMAS[name]}} for name in SCHEMAS]


def parse(format_name, thinking, chunks):
    parser = ReasoningParser(thinking, TOOL_FORMATS[format_name].parser(SCHEMAS))
    pieces = [piece for chunk in chunks for piece in parser.push(chunk)] + parser.flush()
    assert "" not in pieces and Reasoning("") not in pieces
    return (
        "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        "".join(piece for piece in pieces if isinstance(piece, str)),
        [(piece.name, json.loads(piece.arguments)) for piece in pieces if isinstance(piece, ToolCall)],
    )


def parse_at_every_split(format_name, thinking, text):
    whole = parse(format_name, thinking, [text])
    assert parse(format_name, thinking, text) == whole
    for cut in range(len(text)):
        assert parse(format_name, thinking, [text[:cut], text[cut:]]) == whole, cut
    return whole


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def minimax(**values):
    lines = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in values.items())
    return f'<minimax:tool_call>\n<invoke name="f">\n{lines}</invoke>\n</minimax:tool_call>'


CASES = [
    ("hermes", "Plain <tool text  \n", ("", "Plain <tool text  \n", [])),
    ("hermes", "<think>\nSo\n</think>\n\n  Yes", ("So", "  Yes", [])),
    ("hermes", "<think>\n\n</think>\n\nYes <think>", ("", "Yes <think>", [])),
    ("hermes", "<think>Cut sho</th", ("Cut sho</th", "", [])),
    ("hermes", " <thin", ("", " <thin", [])),
    ("hermes", "<think>" + hermes('{"name": "g"}') + "</think>", (hermes('{"name": "g"}'), "", [])),
    ("hermes", "Sure.\n" + hermes('{"name": "g"}') + "\n", ("", "Sure.", [("g", {})])),
    (
        "hermes",
        hermes('{"arguments": {"count": 7}, "name": "f"}') + "\n" + hermes('{"name": "g", "arguments": {}}'),
        ("", "", [("f", {"count": 7}), ("g", {})]),
    ),
    (
        "hermes",
        hermes(r'{"name": "f", "arguments": {"text": "\"</tool_call>"}}'),
        ("", "", [("f", {"text": '"</tool_call>'})]),
    ),
    ("hermes", '<tool_call>{"name": "g", "arguments": {}}', ("", "", [("g", {})])),
    ("hermes", 'A <tool_call>{"name": "g", "argu', ("", 'A <tool_call>{"name": "g", "argu', [])),
    ("hermes", hermes("oops") + hermes('{"name": "g"}'), ("", hermes("oops"), [("g", {})])),
    (
        "llama3_json",
        '{"type": "function", "name": "f", "parameters": {"text": "}"}}; {"name": "g", "parameters": {}}',
        ("", "", [("f", {"text": "}"}), ("g", {})]),
    ),
    ("llama3_json", ' {"name": "Paris"} is JSON', ("", ' {"name": "Paris"} is JSON', [])),
    ("llama3_json", '{"city": "Paris"}', ("", '{"city": "Paris"}', [])),
    ("llama3_json", '{"name": "g", "parameters": {}}\nDone', ("", "Done", [("g", {})])),
    (
        "minimax_m2",
        minimax(text="7", count="7", note="null", nested='{"a": [1]}', code="1"),
        ("", "", [("f", {"text": "7", "count": 7, "note": None, "nested": {"a": [1]}, "code": "1"})]),
    ),
    (
        "minimax_m2",
        minimax(text=" a\n</minimax:tool_call></parameter> b\n"),
        ("", "", [("f", {"text": " a\n</minimax:tool_call></parameter> b\n"})]),
    ),
    ("minimax_m2", "Ok\n" + minimax(), ("", "Ok", [("f", {})])),
    ("minimax_m2", minimax(count=1)[:50], ("", minimax(count=1)[:50], [])),
]


@pytest.mark.parametrize(("format_name", "text", "expected"), CASES)
def test_a_reply_is_the_same_at_every_split(format_name, text, expected):
    assert parse_at_every_split(format_name, "possible", text) == expected


FRAGMENTS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "g"}', '{"name": ', "{", "}", '"',
    "\\", "\n", " ", ";", "a", "<", minimax(count=1), "<minimax:tool_call>", "</minimax:tool_call>",
    '<parameter name="k">',
]  # fmt: skip


@settings(max_examples=400)
@given(
    st.sampled_from(sorted(TOOL_FORMATS)),
    st.sampled_from(["possible", "open", "closed"]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.lists(st.integers(0, 120)),
)
def test_even_nonsense_is_read_the_same_however_it_is_cut(format_name, thinking, text, cuts):
    chunks = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert parse(format_name, thinking, chunks) == parse(format_name, thinking, [text])


WORDS = st.text('ab7 é"\\{}<\n', max_size=8)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": WORDS,
        "count": st.integers(),
        "nested": st.dictionaries(
            WORDS, st.lists(st.integers() | WORDS | st.booleans(), max_size=2), max_size=2
        ),
    },
)


@pytest.mark.parametrize(
    ("name", "format_name", "end_of_turn"),
    [
        ("Qwen3", "hermes", "<|im_end|>"),
        ("Llama-3.2-1B-Instruct", "llama3_json", "<|eot_id|>"),
        ("MiniMax-M2", "minimax_m2", "[e~["),
    ],
)
def test_what_a_real_template_writes_is_read_back(real_template, name, format_name, end_of_turn):
    template = ChatTemplate({"default": real_template(name)}, {"bos_token": ""})
    assert detect_tool_format(template.source) == format_name
    question, variables = [{"role": "user", "content": "Go"}], {"date_string": "today"}
    prompt = template.render(question, TOOLS, variables)
    llama = format_name == "llama3_json"
    reasoning, content = ("", "") if llama else ("Let me see.", "One moment.")

    @settings(max_examples=15, deadline=None)
    @given(st.lists(ARGUMENTS, min_size=1, max_size=1 if llama else 2))
    def check(arguments):
        calls = [{"function": {"name": "f", "arguments": one}} for one in arguments]
        answer = {
            "role": "assistant",
            "content": content,
            "reasoning_content": reasoning,
            "tool_calls": calls,
        }
        text = template.render([*question, answer], TOOLS, variables, add_generation_prompt=False)
        assert text.startswith(prompt)
        reply = text.removeprefix(prompt).rpartition(end_of_turn)[0]
        expected = (reasoning, content, [("f", one) for one in arguments])
        assert parse_at_every_split(format_name, thinking_after(prompt), reply) == expected

    check()


def test_a_template_without_tools_has_no_format(real_template):
    assert detect_tool_format(real_template("Phi-3.5-mini-instruct")) is None


def test_only_the_first_call_is_kept_when_parallel_calls_are_off():
    parser = FirstCallOnly(TOOL_FORMATS["hermes"].parser(SCHEMAS))
    assert parser.push(hermes('{"name": "g"}') + hermes('{"name": "f"}')) == [ToolCall("g", "{}")]


def test_the_flag_offers_every_format():
    declared = GatewaySettings.__dataclass_fields__["tool_call_parser"].metadata["setting"]
    assert sorted(declared.choices) == sorted(TOOL_FORMATS)
