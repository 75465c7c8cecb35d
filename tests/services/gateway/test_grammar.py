import json
import random
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import jsonschema
import msgspec
import pydantic
import pytest

from baton_decode.grammar import GrammarCompiler
from baton_gateway.api.formats import StructuredOutputs
from baton_gateway.errors import ApiError
from baton_gateway.parsers.grammar import OutputConstraint, ReplyShape, build_grammar
from baton_gateway.parsers.reasoning import THINK_TAGS, ReasoningFormat
from baton_wire.messages import Sampling
from tests.services.gateway.chats import conversation, parse
from tests.services.gateway.scripted import VOCAB_SIZE
from tests.services.gateway.templates import END, TEMPLATES

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CLOSED_COUNT = COUNT | {"additionalProperties": False}


class Matcher:
    """Decode's side of a grammar."""

    def __init__(self, folder, tokenizer, size):
        self.tokenizer = tokenizer
        self._compiler = GrammarCompiler(folder, size)
        self._end = tokenizer.added[END]

    def start(self, grammar):
        return self._compiler.compile(Sampling(stop_tokens=(self._end,), grammar=grammar)).result()

    def accepts(self, grammar, text, ids=None):
        state = self.start(
            build_grammar(grammar, self.tokenizer) if isinstance(grammar, ReplyShape) else grammar
        )
        for token in [*(ids or self.tokenizer.encode(text, add_special_tokens=False)), self._end]:
            if not state.allowed()[token // 8] >> token % 8 & 1:
                assert not state.error
                return False
            state.consume(token)
        return True

    def ramble(self, grammar, draw, start=""):
        """Any text that the grammar allows, with a liking for whatever ends a value."""
        state, ids = self.start(grammar), self.tokenizer.encode(start, add_special_tokens=False)
        for token in ids:
            state.consume(token)
        liked = {
            self._end,
            *self.tokenizer.special,
            *self.tokenizer.encode('"}],<', add_special_tokens=False),
        }
        while True:
            mask = int.from_bytes(state.allowed(), "little")
            allowed = [token for token in range(self.tokenizer.size) if mask >> token & 1]
            (token,) = draw.choices(allowed, [30 if token in liked else 1 for token in allowed])
            if token == self._end:
                return self.tokenizer.decode(ids)
            ids.append(token)
            state.consume(token)


@pytest.fixture(scope="module")
def words(smollm, model):
    return Matcher(smollm, model.tokenizer, VOCAB_SIZE)


@pytest.fixture(scope="module")
def letters(bytes_folder, speaking):
    return Matcher(bytes_folder, speaking("hermes").tokenizer, 320)


def following(schema, strict=False, **fields):
    return ReplyShape(constraint=OutputConstraint("response_format", schema, strict), **fields)


@pytest.mark.parametrize("tags", ["text", "tokens", "special tokens"])
@pytest.mark.parametrize(
    ("thinking", "text", "allowed"),
    [
        ("closed", '{"n": 1}', True),
        ("closed", '{"n":1}', True),
        ("closed", '{\n    "n": 1\n}', True),
        ("closed", '{\n\n"n": 1}', False),
        ("closed", '{"n":  1}', False),
        ("closed", '{"n": 1}\n', False),
        ("closed", '{"n": "1"}', False),
        ("closed", '{"n": 1} and', False),
        ("closed", '<think>a</think>{"n": 1}', False),
        ("possible", '{"n": 1}', True),
        ("possible", '<think>\nA {thought}\n</think>\n\n{"n": 1}', True),
        ("possible", '<think></think>{"n": 1}', True),
        ("possible", '<think>{"n": 1}', False),
        ("possible", "<think>a</think>\n\nNo.", False),
        ("open", 'Hm.\n</think>\n\n{"n": 1}', True),
        ("open", '{"n": 1}', False),
        ("open", 'a</think>b</think>{"n": 1}', False),
    ],
)
def test_the_schema_binds_the_answer_and_leaves_the_reasoning_free(
    words, letters, tags, thinking, text, allowed
):
    reasoning = THINK_TAGS
    if tags == "special tokens":
        reasoning = ReasoningFormat(names=(), signature="", opening="[THINK]", closing="[/THINK]")
        text = text.replace("<think>", "[THINK]").replace("</think>", "[/THINK]")
    shape = following(CLOSED_COUNT, reasoning=reasoning, thinking=thinking)
    assert (words if tags == "text" else letters).accepts(shape, text) == allowed


def tools(strict=None, **schemas):
    return [
        {
            "type": "function",
            "function": {"name": name, "description": "", "parameters": schema, "strict": strict},
        }
        for name, schema in schemas.items()
    ]


FLAT = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "text": {"type": "string"}, "unit": {"enum": ["c", "cm"]}},
    "required": ["n"],
}
NESTED = {
    "properties": {"a": {"$ref": "#/$defs/a"}, "word": {"type": "string", "maxLength": 3}},
    "required": ["a"],
    "$defs": {"a": {"properties": {"b": {"const": 3}}, "type": "object"}},
}


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_forced_and_strict_calls_follow_their_schema_in_the_models_own_format(
    speaking, letters, name, choice
):
    model = speaking(name)
    offered = tools(choice == "auto", f=FLAT, fn=COUNT)
    grammar = conversation(tools=offered, tool_choice=choice).next_turn(model).grammar

    def accepts(*calls, before=""):  # a schema is enforced on JSON, and not on Python's keywords
        return letters.accepts(
            grammar, before + replace(model.tool_format, write_arguments=json.dumps).write(calls)
        )

    good = ("f", {"n": 1, "text": 'a "b"\n', "unit": "c"})
    assert accepts(good) and accepts(("fn", {"n": -2}))
    assert accepts(good, good) == (model.tool_format.between is not None)
    for arguments in ({}, {"n": "x"}, {"n": 1, "other": 2}, {"n": 1, "unit": "km"}):
        assert not accepts(("f", arguments)), arguments
    assert not accepts(("h", {"n": 1}))
    before_answer = ""
    if form := model.reasoning:
        before_answer = form.before_answer
        assert accepts(good, before=f"{form.opening}Use <tool_call>.{form.closing}{form.after}")
    assert letters.accepts(grammar, before_answer + "Plain {words}") == (choice == "auto")
    if model.tool_format.openings:
        assert accepts(good, before="One moment.\n") == (choice == "auto")


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(speaking, letters, name):
    schemas = {"f": FLAT | {"properties": FLAT["properties"] | {"text": {"type": "boolean"}}}, "g": NESTED}
    turn = conversation(tools=tools(**schemas), tool_choice="required").next_turn(model := speaking(name))
    no_thought = form.opening + form.closing + form.after if (form := model.reasoning) else ""
    for seed in range(8):
        text = letters.ramble(turn.grammar, random.Random(seed), no_thought)
        _, content, calls = parse(turn, [text])
        assert calls and not content, text
        for called, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[called] | {"additionalProperties": False})


@pytest.mark.parametrize("name", ["llama3_json", "granite", "hermes"])
@pytest.mark.parametrize("key", ["n", "name", "names"])
def test_an_answer_may_look_like_a_call(speaking, letters, name, key):
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    model = speaking(name)
    turn = conversation(tools=tools(f=COUNT), constraint=OutputConstraint("p", schema)).next_turn(model)
    for text in (f'{{"{key}": "x"}}', f'{{"{key}": "<tool_call>{{", "a": 1}}', f'{{\n "{key}":"fine"}}'):
        assert letters.accepts(turn.grammar, text), text
        assert parse(turn, text) == ("", text, [])
    assert letters.accepts(turn.grammar, model.tool_format.write([("f", {"n": 1})]))
    assert not letters.accepts(turn.grammar, f'{{"{key}": 1}}')


def test_an_object_whose_properties_are_spread_over_schemas_stays_open(letters):
    shape = ReplyShape(
        tools={"f": {"allOf": [COUNT, {"properties": {"m": {"const": 2}}, "required": ["m"]}]}}
    )
    assert letters.accepts(shape, shape.tool_format.write([("f", {"n": 1, "m": 2})]))


class Everything(pydantic.BaseModel):
    path: Path
    data: bytes
    id: pydantic.UUID4
    secret: pydantic.SecretStr
    coded: pydantic.Base64Str
    tags: set[int]
    names: dict[pydantic.constr(max_length=3), int]
    price: Decimal
    size: pydantic.confloat(le=3.4e38)


def test_what_pydantic_writes_is_taken_and_what_is_not_enforced_is_logged(words, caplog):
    value = {
        "path": "a", "data": "b", "id": "3f2b8c1e-9d4a-4e6b-8a7c-0123456789ab", "secret": "c",
        "coded": "YQ==", "tags": [1], "names": {"a": 1}, "price": "1.5", "size": 2.5,
    }  # fmt: skip
    shape = following(Everything.model_json_schema())
    assert words.accepts(shape, json.dumps(value))
    assert not words.accepts(shape, json.dumps(value | {"id": "7"}))
    assert "Not enforced" in caplog.text and "uniqueItems" in caplog.text


def test_what_zod_writes_for_nothing_and_for_a_record_is_enforced(words):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}
    shape = following({"anyOf": [{"not": {}}, record]}, strict=True)
    assert words.accepts(shape, '{"a": null}') and not words.accepts(shape, "1")
    assert words.accepts(following({"properties": {"a": {"not": {}}}, "required": ["a"]}), '{"a": null}')


def test_an_object_may_have_thousands_of_optional_properties(words):
    schema = {"properties": {f"k{number}": {"type": "integer"} for number in range(2000)}, "type": "object"}
    assert words.accepts(following(schema), '{"k1": 1, "k1999": 2}')


@pytest.mark.parametrize("text", ["<|im_end|>", "<filename>"])
def test_a_constant_that_looks_like_a_special_token_is_written_in_ordinary_ones(words, text):
    shape = following({"const": text})
    ordinary = [
        token
        for part in ('"<', text[1:] + '"')
        for token in words.tokenizer.encode(part, add_special_tokens=False)
    ]
    assert words.accepts(shape, "", ordinary) and not words.accepts(shape, json.dumps(text))


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"regex": r"^\d+/\w$"}, "12/a", "12/"),
        ({"choice": ["yes", "yes, é", ""]}, "yes, é", "no"),
        ({"json": json.dumps(COUNT)}, '{"n": 1}', "{}"),
        ({"json_object": True}, "{}", "1"),
        ({"grammar": 'root ::= "a" tail+\ntail ::= [0-9]'}, "a12", "a"),
        ({"grammar": 'start: "a" TAIL+\nTAIL: /[0-9]/'}, "a12", "a"),
    ],
)
def test_every_kind_of_structured_output_binds_the_answer(words, fields, good, bad):
    (answer,) = msgspec.convert(fields, StructuredOutputs).constraints("structured_outputs.")
    shape = ReplyShape(constraint=answer, reasoning=THINK_TAGS, thinking="possible")
    assert words.accepts(shape, good) and words.accepts(shape, f"<think>{bad}</think>\n{good}")
    assert not words.accepts(shape, bad)


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"type": "strnig"}, "strnig"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "string", "pattern": "(?!a)b"}, "look-around"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "(?i)unsatisfiable"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"enum": ["x" * 600_000]}, "the limit is 524,288"),
        ({"properties": dict.fromkeys(map(str, range(2049)), True)}, "the limit is 2,048"),
        ({"allOf": [{"required": list(map(str, range(2000)))}] * 17}, "the limit is 32,768"),
        (
            {"prefixItems": [{"properties": dict.fromkeys(map(str, range(400)), True)}] * 40},
            "16,000 optional properties, but the limit is 8,192",
        ),
    ],
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused_with_the_cause(model, schema, complaint):
    with pytest.raises(ApiError, match=complaint) as refusal:
        build_grammar(following(schema, strict=True), model.tokenizer)
    assert (refusal.value.status, refusal.value.param) == (400, "response_format")
