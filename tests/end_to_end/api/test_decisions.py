"""`/v1/decisions`, through the `openai` client."""

import math

import openai
import pytest

TICKET = "I was charged twice for my subscription this month, and I want my money back. " * 6
REFUND = {"type": "predicate", "name": "refund", "instructions": "Does the customer want a refund?"}
TEAM = {
    "type": "choice",
    "instructions": "What is the message about?",
    "choices": [{"value": "money", "description": "charges and refunds"}, {"value": "weather"}],
}
ANGER = {
    "type": "score",
    "instructions": "How angry is the customer?",
    "levels": [{"label": label} for label in ("not at all", "not much", "very")],
}
PHOTO = {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]}


def decide(server, questions, given=TICKET, **fields):
    return server.client.decisions.create(model=server.model, input=given, questions=questions, **fields)


def test_each_kind_of_question_is_answered_as_it_is_alone(server):
    together = decide(server, [REFUND, TEAM, ANGER]).answers
    assert [decide(server, [each]).answers[0] for each in (REFUND, TEAM, ANGER)] == together
    refund, team, anger = together
    assert (refund.type, refund.name, team.name) == ("predicate", "refund", None)
    best = max(team.probabilities, key=lambda each: each.probability)
    assert (team.choice, team.confidence) == (best.value, pytest.approx(2 * best.probability - 1))
    assert [(each.value, each.label) for each in anger.probabilities] == list(
        enumerate(("not at all", "not much", "very"))
    )
    assert sum(each.probability for each in anger.probabilities) == pytest.approx(1)
    assert anger.score == pytest.approx(sum(each.value * each.probability for each in anger.probabilities))


def test_a_probability_is_the_models_for_yes_among_yes_and_no(server):
    question = (
        f"Question about the input: {REFUND['instructions']}\nAnswer yes if that is true, and no if not."
    )
    chat = {"messages": [{"role": "user", "content": f'Input:\n"""\n{TICKET}\n"""\n\n{question}'}]}
    prompt = server.post("/tokenize", chat).json()["tokens"]

    def chance(word):
        spellings = [lead + each for lead in ("", " ") for each in (word, word.title())]
        prompts = [prompt + server.post("/tokenize", {"prompt": each}).json()["tokens"] for each in spellings]
        body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
        choices = server.post("/v1/completions", body).json()["choices"]
        return sum(math.exp(each["logprobs"]["token_logprobs"][-1]) for each in choices)

    yes, no = chance("yes"), chance("no")
    assert decide(server, [REFUND]).answers[0].probability == pytest.approx(yes / (yes + no), abs=1e-5)


def test_the_input_is_computed_once(tiny_server):
    def num_computed():
        steps = tiny_server.wait_idle()
        return sum(each["counters"].get("computed_tokens", 0) for each in steps["workers"])

    def settled():
        seen = [num_computed()]
        tiny_server.wait_for(lambda _: seen.append(num_computed()) or seen[-10:].count(seen[-1]) == 10)
        return seen[-1]

    before, questions = settled(), [REFUND | {"instructions": f"Is it {number}?"} for number in range(8)]
    usage = decide(tiny_server, questions, TICKET * 8, extra_body={"cache_salt": "once"}).usage
    assert usage.input_tokens / 8 < settled() - before < 2 * usage.input_tokens / 8


def test_a_conversation_json_and_255_typed_choices_are_taken(tiny_server):
    conversation = [
        {"role": "user", "content": [{"type": "input_json", "data": {"order": 7}}]},
        {"type": "function_call", "call_id": "1", "name": "look_up", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Shipped."},
    ]
    values = [True, "true", *(f"item {number}" for number in range(253))]
    question = TEAM | {"choices": [{"value": value} for value in values]}
    (answer,) = decide(tiny_server, [question], conversation).answers
    assert [each.value for each in answer.probabilities] == values
    assert len({each.probability for each in answer.probabilities}) == 255
    conversation[0]["content"][0]["data"]["order"] = 8
    assert decide(tiny_server, [question], conversation).answers != [answer]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": ""}, "There is no text in input"),
        ({"questions": []}, "Invalid questions"),
        ({"questions": [REFUND | {"type": "choice"}]}, r"questions\[0\].choices is required"),
        ({"questions": [TEAM | {"choices": [{"value": "a"}] * 2}]}, "have the same value"),
        ({"input": [PHOTO, {"role": "user", "content": "And?"}]}, "takes text only"),
        ({"temperature": 0.5}, "does not support temperature"),
        ({"stream": True}, "does not support stream"),
    ],
)
def test_a_bad_decision_is_refused_by_name(tiny_server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        decide(tiny_server, [REFUND], extra_body=fields)
