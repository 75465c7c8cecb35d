import pytest
from llguidance import LLMatcher, LLTokenizer

from baton_gateway.errors import ApiError
from baton_gateway.parsers.grammar import Shape, build_grammar

COUNT = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}
CALL = '{"name": "f", "arguments": {"n": 1}}'


@pytest.fixture(scope="module", params=["tags are tokens", "tags are text"])
def accepts(request, model, smollm, thinker, thinker_folder):
    """Whether a matcher, made as decode makes it, lets a whole reply through."""
    served, folder = (thinker, thinker_folder) if request.param == "tags are tokens" else (model, smollm)
    vocabulary = LLTokenizer(f"{folder}/tokenizer.json", eos_token=2, slices=[])

    def check(shape, thinking, text):
        matcher = LLMatcher(
            vocabulary, build_grammar(shape, thinking, served.tokenizer.added, "p"), log_level=0
        )
        assert not matcher.is_error(), matcher.get_error()
        for token in [*served.tokenizer.encode(text, add_special_tokens=False), 2]:
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return True

    return check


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
def test_the_schema_binds_the_answer_and_leaves_the_reasoning_free(accepts, thinking, text, allowed):
    assert accepts(Shape(COUNT), thinking, text) == allowed


def test_forced_calls_follow_their_own_tools_schema(accepts):
    tools = {"f": COUNT, 'q"é': {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"const": 3}}}}
    assert accepts(Shape(tools=tools), "closed", CALL)
    assert accepts(Shape(tools=tools), "closed", r'{"name": "q\"é", "arguments": {"a": 3}}')
    assert not accepts(Shape(tools=tools), "closed", '{"name": "f", "arguments": {"a": 3}}')
    assert not accepts(Shape(tools=tools), "closed", f"{CALL}\n{CALL}")
    assert accepts(Shape(tools=tools, many_calls=True), "closed", f"{CALL}\n{CALL}")
    assert not accepts(Shape(tools=tools), "closed", '{"n": 1}')


@pytest.mark.parametrize("key", ["n", "name", "names"])
def test_an_answer_may_begin_as_a_call_does(accepts, key):
    shape = Shape(
        {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}, {"f": COUNT}
    )
    for text in (f'{{"{key}": "f"}}', f'{{"{key}": "f", "a": 1}}', f'{{\n "{key}":"fine"}}', CALL):
        assert accepts(shape, "closed", text), text
    assert not accepts(shape, "closed", f'{{"{key}": 1}}')


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"type": "strnig"}, "strnig"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "(?i)unsatisfiable"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"enum": ["x" * 600_000]}, "the limit is 524,288"),
        ({"properties": dict.fromkeys(map(str, range(2049)), True)}, "the limit is 2,048"),
        ({"allOf": [{"required": list(map(str, range(2000)))}] * 17}, "the limit is 32,768"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, complaint):
    with pytest.raises(ApiError, match=complaint) as refusal:
        build_grammar(Shape(schema), "closed", {}, "response_format")
    assert (refusal.value.status, refusal.value.param) == (400, "response_format")
