"""Every message, tool and past call reaches the model, on any template."""

import pytest

from baton_gateway.errors import ApiError
from tests.services.gateway import chats
from tests.services.gateway.chats import GO, TOOLS, conversation, parse
from tests.services.gateway.templates import FORGETFUL, TEMPLATES, template

CALL = {"id": "call_1", "function": {"name": "g", "arguments": '{"n": 1}'}}
LOOP = [
    {"role": "system", "content": "Help."},
    *GO,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "7"},
]


@pytest.mark.parametrize("name", TEMPLATES | FORGETFUL)
def test_nothing_is_left_out_of_a_random_chat(speaking, name):
    chats.check_nothing_is_left_out(speaking(name), range(60))


@pytest.mark.parametrize("name", TEMPLATES | FORGETFUL)
def test_any_reply_is_read_the_same_however_it_is_cut_and_can_be_sent_back(speaking, name):
    chats.check_replies_are_taken_back(speaking(name), range(80))


def test_smollm2_gets_tools_calls_and_results_as_documented(model):
    assert conversation(LOOP, [{"type": "function", "function": {"name": "g"}}]).render(model) == (
        "<|im_start|>system\nHelp.\n\nYou are an expert in function calling. "
        "Make one or more tool calls when they help to answer the question.\n\n"
        'You have access to these tools:\n<tools>[{"type": "function", "function": '
        '{"name": "g", "parameters": {"type": "object"}}}]</tools>\n'
        "\nTo make tool calls, the output MUST be in this format, with no other text:\n"
        '<tool_call>[{"name": "tool_name", "arguments": {"argument_name": "value"}}]</tool_call><|im_end|>\n'
        "<|im_start|>user\nGo<|im_end|>\n"
        '<|im_start|>assistant\n<tool_call>[{"name": "g", "arguments": {"n": 1}}]</tool_call><|im_end|>\n'
        "<|im_start|>user\nTool result: 7\n\n"
        "Go on from this result: answer in plain words, or call another tool.<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("name", ["hermes", "mistral", "mistral list", "gemma4", "openai", "llama3_json"])
def test_a_template_that_can_print_calls_and_results_prints_them_itself(speaking, name):
    prompt = conversation(LOOP).render(speaking(name))
    assert "<|im_start|>tool:" in prompt and "You have access" not in prompt


def test_a_system_message_goes_before_the_users_where_it_has_no_place(speaking):
    prompt = conversation(LOOP[:2], []).render(speaking("no system"))
    assert prompt == "<|im_start|>user:Help.\n\nGo<|im_end|><|im_start|>assistant:"


def test_a_function_call_of_the_older_kind_is_a_call(speaking):
    older = [
        *LOOP[:2],
        {"role": "assistant", "function_call": CALL["function"]},
        {"role": "function", "content": "7"},
    ]
    assert conversation(older).render(speaking("hermes")) == conversation(LOOP).render(speaking("hermes"))


def test_what_no_rewording_brings_in_is_refused_by_name(speaking):
    model = speaking("{% for m in messages[-2:] %}{{ m.content }}{% endfor %}")
    with pytest.raises(ApiError, match="would leave out the user message 'First'"):
        conversation(
            [{"role": "user", "content": "First"}, {"role": "assistant", "content": "b"}, *GO], []
        ).render(model)


def test_a_template_with_an_unknown_format_takes_only_forced_calls(speaking):
    model = speaking("{{ tools | tojson }}{{ messages | tojson }}")
    assert conversation(tool_choice="required").next_turn(model).grammar
    with pytest.raises(ApiError, match="--tool-call-parser"):
        conversation(GO, TOOLS).next_turn(model)


@pytest.mark.parametrize(
    ("begun", "rest", "expected"),
    [("One,", " two</think>", ("", " two</think>", [])), ("<think>One", "!</think>Two", ("!", "Two", []))],
)
def test_a_final_message_is_continued_where_it_stops(speaking, begun, rest, expected):
    messages = [*GO, {"role": "assistant", "content": begun}]
    turn = conversation(messages, continue_final_message=True).next_turn(speaking("hermes"))
    assert turn.text.endswith(f"assistant:{begun}")
    assert parse(turn, rest) == expected


def only_efforts(*levels):
    is_taken = f"reasoning_effort is undefined or reasoning_effort in {levels}"
    return "{{ reasoning_effort if " + is_taken + " else raise_exception('Unexpected effort') }}"


@pytest.mark.parametrize(
    ("source", "effort", "printed"),
    [
        ("{{ enable_thinking }}", "low", "True"),
        ("{{ enable_thinking }}", "none", "False"),
        ("{{ reasoning_effort }}", "low", "low"),
        ("{{ 'off' if reasoning_effort == 'none' else reasoning_effort }}", "none", "off"),
        ("{{ 'plain' }}", "high", "plain"),
        (only_efforts("xhigh", "medium", "low"), "high", "xhigh"),
        (only_efforts("xhigh", "medium", "low"), "minimal", "low"),
        (only_efforts("xhigh", "medium", "low"), "max", "xhigh"),
        (only_efforts("xhigh", "medium", "low"), "medium", "medium"),
        (only_efforts("none", "high"), "low", "high"),
        (only_efforts("none", "high"), "none", "none"),
        (only_efforts("none", "max"), True, "max"),
        ("{% if enable_thinking %}+" + only_efforts("low") + "{% endif %}", "max", "+low"),
    ],
)
def test_reasoning_effort_sets_what_the_template_has(speaking, source, effort, printed):
    model = speaking("{{ messages[0].content }}" + source)
    assert conversation(GO, [], effort=effort).render(model) == "Go" + printed


def test_reasoning_that_cannot_be_switched_off_is_refused(speaking):
    with pytest.raises(ApiError, match="cannot switch reasoning off"):
        conversation(effort="none").next_turn(speaking(TEMPLATES["minimax_m2"] + "<think>"))


@pytest.mark.parametrize(
    ("content", "printed"),
    [
        ("{{ m.thinking }}|{{ m.content }}", "Hm.|Wait."),
        (
            "{{ raise_exception('Both') if m.thinking and m.content else m.thinking or m.content }}",
            "Hm.\n\nWait.",
        ),
        (
            "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
            "{{ part.text if 'text' in part else '[THINK]' + part.thinking + '[/THINK]' }}{% endfor %}",
            "[THINK]Hm.[/THINK]Wait.",
        ),
        ("{{ m.content }}", "Wait."),
    ],
    ids=["LFM2.5", "gpt-oss", "Ministral", "no place"],
)
def test_the_reasoning_of_a_tool_loop_goes_where_the_template_looks_for_it(speaking, content, printed):
    model = speaking(template("<tool_call>{{ f | tojson }}", think=None, content=content))
    messages = [*GO, LOOP[2] | {"content": "Wait.", "reasoning": "Hm."}, LOOP[3]]
    assert f"assistant:{printed}<tool_call>" in conversation(messages).render(model)


def test_a_default_that_a_template_cannot_print_costs_no_tool_its_wording(speaking):
    defaults = (
        "{% for tool in tools or [] %}{% for _, p in tool.function.parameters.properties | items %}"
        "{{ '// default: ' + (p.default if p.enum else p.default | tojson) }}\n{% endfor %}{% endfor %}"
    )
    model = speaking(template("<tool_call>{{ f | tojson }}", before=defaults))
    properties = {"a": {"type": "integer", "enum": [1, 2], "default": 1}, "b": {"default": 2}}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
    prompt = conversation(GO, [tool]).render(model)
    assert prompt.startswith("// default: 1\n// default: 2\n") and "You have access" not in prompt
