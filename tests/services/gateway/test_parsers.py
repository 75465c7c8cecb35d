import json

import pytest

from baton_gateway.parsers.formats import TOOL_FORMATS
from baton_gateway.parsers.pieces import Arguments
from tests.services.gateway import chats
from tests.services.gateway.chats import INCOMPLETE, conversation, parse, parse_at_every_split
from tests.services.gateway.templates import END, TEMPLATES, template


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def minimax(**values):
    lines = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in values.items())
    return f'<minimax:tool_call>\n<invoke name="f">\n{lines}</invoke>\n</minimax:tool_call>'


def text(content):
    return content, ("", content, [])


G = [("g", {})]
CASES = {
    "hermes": [
        text("Plain <tool text  \n"),
        text(" <thin"),
        text('A <tool_call>{"name": "g", "argu'),
        text('{"name": "g"}'),
        ("<think>\nSo\n</think>\n\n  Yes", ("So", "  Yes", [])),
        ("<think>\n\n</think>\n\nYes <think>", ("", "Yes <think>", [])),
        ("<think>Cut sho</th", ("Cut sho</th", "", [])),
        ("<think>" + hermes('{"name": "g"}') + "</think>", (hermes('{"name": "g"}'), "", [])),
        ("Sure.\n" + hermes('{"name": "g", "arguments": null}') + "\n", ("", "Sure.", G)),
        (
            hermes('{"arguments": {"count": 7}, "name": "f"}') + "\n" + hermes('{"name": "g"}'),
            ("", "", [("f", {"count": 7}), *G]),
        ),
        (
            hermes(r'{"name": "f", "arguments": {"text": "\"</tool_call>"}}'),
            ("", "", [("f", {"text": '"</tool_call>'})]),
        ),
        ('<tool_call>{"name": "g", "arguments": {}}', ("", "", G)),
        ('<tool_call>{"name": "g", "arguments": {}</tool_call>', ("", "", G)),
        ('<tool_call>{"name": "f", "arguments": {"on": ', ("", "", [("f", {"on": INCOMPLETE})])),
        (hermes("oops") + hermes('{"name": "g"}'), ("", hermes("oops"), G)),
        ('<tool_call>[{"name": "g"}, {"name": "g"}]</tool_call>', ("", "", G * 2)),
        ("<tool_call><function=f><parameter=count>7</parameter></function>", ("", "", [("f", {"count": 7})])),
    ],
    "smollm2": [
        text("[1, 2] is a list"),
        text("[]"),
        ("<tool_call>[]</tool_call>No need.", ("", "No need.", [])),
        ('[{"name": "g", "arguments": {}}]', ("", "", G)),
        ('<tool_call>[{"name": "g"}, oops]', ("", "oops]", G)),
    ],
    "granite": [
        ('<tool_call>[{"arguments": {}, "name": "g"}]', ("", "", G)),
        ("Here is my thought process:\nSo.\n\nHere is my response: Yes", ("So.", "Yes", [])),
        text("Here is my answer"),
    ],
    "lfm2": [
        (
            "So<|tool_call_start|>[f(text='it's \\'a\\'\\n', nested={'a': (1, None)}, on=True), "
            "g()]<|tool_call_end|>",
            ("", "So", [("f", {"text": "it's 'a'\n", "nested": {"a": [1, None]}, "on": True}), *G]),
        ),
        ('<|tool_call_start|>[f({"count": 7})]<|tool_call_end|>Wait.', ("", "Wait.", [("f", {"count": 7})])),
        text("[g()]"),
    ],
    "llama3_json": [
        (
            '{"type": "function", "name": "f", "parameters": {"text": "}"}}; {"name": "g", "parameters": {}}',
            ("", "", [("f", {"text": "}"}), *G]),
        ),
        text(' {"name": "Paris"} is JSON'),
        text('{"city": "Paris"}'),
        ('{"name": "g", "parameters": {}}\nDone', ("", "Done", G)),
    ],
    "minimax_m2": [
        (
            minimax(text="7", count="7", note="null", nested='{"a": [1]}', code="1"),
            ("", "", [("f", {"text": "7", "count": 7, "note": None, "nested": {"a": [1]}, "code": "1"})]),
        ),
        (
            minimax(text=" a\n</minimax:tool_call></parameter> b\n"),
            ("", "", [("f", {"text": " a\n</minimax:tool_call></parameter> b\n"})]),
        ),
        ("Ok\n" + minimax(), ("", "Ok", [("f", {})])),
        text(minimax(count=1)[:45]),
        (minimax(text="rm -r /tmp/x")[:68], ("", "", [("f", {"text": INCOMPLETE})])),
    ],
    "qwen3_xml": [
        (
            "<tool_call>\n<function=f>\n<parameter=text>\n\nTrue\n\n</parameter>\n<parameter=on>\nTrue\n"
            "</parameter>\n</function>\n</tool_call>",
            ("", "", [("f", {"text": "\nTrue\n", "on": True})]),
        ),
    ],
    "glm47": [("<tool_call>g</tool_call>", ("", "", G))],
    "mistral": [
        ("[THINK]So[/THINK]Yes[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}", ("So", "Yes", G)),
        text("[TOOL_CALLS]g[ARGS]"),
    ],
    "gemma4": [
        (
            '<|tool_call>call:f{a b:None,c:[<|"|>},:<|"|>,-1e3],d:{<|"|>e<|"|>:word}}<tool_call|>',
            ("", "", [("f", {"a b": None, "c": ["},:", -1000], "d": {"e": "word"}})]),
        ),
        ("<|channel>thought\n<channel|>Yes", ("", "Yes", [])),
    ],
    "openai": [
        (
            "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            ("So", "Yes", []),
        ),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
            ("", "Wait.", G),
        ),
        ("<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>fin", ("So", "", [])),
    ],
}


@pytest.mark.parametrize(
    ("name", "written", "expected"), [(name, *case) for name, cases in CASES.items() for case in cases]
)
def test_a_reply_is_the_same_at_every_split(speaking, name, written, expected):
    assert parse_at_every_split(conversation().next_turn(speaking(name)), written) == expected


def test_every_format_is_picked_from_its_template(speaking):
    assert {speaking(name).tool_format for name in TEMPLATES} == set(TOOL_FORMATS)
    assert all(name.split()[0] in speaking(name).tool_format.names for name in TEMPLATES)
    assert speaking("mistral list", tool_call_parser="mistral").tool_format.first == "["


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_back(speaking, name):
    chats.check_written_calls_are_read_back(speaking(name), range(6), [END])


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_are_given_out_as_they_are_written(speaking, name):
    model = speaking(name)
    written = model.tool_format.write([("f", {"text": "one two three"})])
    pieces = conversation().next_turn(model).new_parser().push(written[: written.index(" three")])
    assert "".join(piece.text for piece in pieces if isinstance(piece, Arguments)).endswith('"one two')


def test_harmony_is_read_without_tools_too(speaking):
    written = CASES["openai"][0][0]
    assert parse(conversation(tools=[]).next_turn(speaking("openai")), written) == ("So", "Yes", [])


@pytest.mark.parametrize(
    ("tools", "answer", "expected"),
    [
        ([], "<response>Yes</response>", ("Yes", [])),
        (chats.TOOLS, "<response>Yes</response>", ("Yes", [])),
        (chats.TOOLS, '<response>Yes<|tool_call|>[{"name": "g"}]</response>', ("Yes", G)),
        (chats.TOOLS, '<response>[{"name": "g"}]</response>', ("", G)),
        (chats.TOOLS, '<|tool_call|>[{"name": "g"}]', ("", G)),
        (chats.TOOLS, "Use <response></response>.", ("Use <response></response>.", [])),
    ],
)
def test_granites_response_tags_are_no_part_of_the_content(speaking, tools, answer, expected):
    turn = conversation(tools=tools).next_turn(
        speaking(template("", hint="<|tool_call|><response></response>"))
    )
    assert parse_at_every_split(turn, f"<think>So</think>{answer}") == ("So", *expected)


def test_a_prompt_may_end_inside_the_reasoning(speaking):
    turn = conversation().next_turn(speaking(TEMPLATES["hermes"] + "<think>\n"))
    assert parse_at_every_split(turn, "So\n</think>\n\nYes") == ("So", "Yes", [])


def test_only_the_first_call_is_kept_when_parallel_calls_are_off(speaking):
    turn = conversation(parallel_tool_calls=False).next_turn(speaking("hermes"))
    assert parse(turn, hermes('{"name": "g"}') + hermes('{"name": "f"}')) == ("", "", [("g", "{}")])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_that_is_cut_anywhere_shows_no_markup_and_no_call_that_seems_whole(speaking, name):
    model = speaking(name)
    turn, form, thought = conversation().next_turn(model), model.tool_format, model.reasoning
    calls = [("f", {"text": "one", "count": 12}), ("g", {})][: 1 if form.between is None else 2]
    written = f"{thought.opening}So{thought.closing}{thought.after}" if thought else ""
    written += ("Yes" if form.openings else "") + form.write(calls)
    _, _, whole_calls = parse(turn, [written])
    for end in range(1, len(written) + 1):
        reasoning, content, begun = outcome = parse(turn, [], cut_at=written[:end])
        assert parse(turn, written[: end - 1], cut_at=written[end - 1]) == outcome
        assert "So".startswith(reasoning) and "Yes".startswith(content), written[:end]
        for (_, arguments), (_, whole) in zip(begun, whole_calls, strict=False):
            values = json.loads(arguments)
            is_marked = values == INCOMPLETE or INCOMPLETE in values.values()
            assert arguments == whole or is_marked, written[:end]
    assert begun == whole_calls


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_stop_string_leaves_no_call_that_seems_whole_unless_it_ends_the_call(speaking, name):
    model = speaking(name)
    turn, form, thought = conversation().next_turn(model), model.tool_format, model.reasoning
    written = f"{thought.opening}So{thought.closing}{thought.after}" if thought else ""
    written += form.write([("f", {"text": "one", "count": 12, "on": True})])
    ((_, whole),) = parse(turn, [written])[2]
    for end in range(1, len(written)):
        kept, stop = written[:end], written[end:]
        values = [json.loads(arguments) for _, arguments in parse(turn, [kept], stop_string=stop)[2]]
        if "12" in kept and stop.startswith(form.ends):
            assert values == [json.loads(whole)], kept
        for each in values:
            assert each in (json.loads(whole), INCOMPLETE) or INCOMPLETE in each.values(), kept
