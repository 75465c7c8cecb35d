"""Grammars in llguidance's Lark dialect: optional reasoning, then JSON or tool calls."""

import json
import re
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from baton_gateway.errors import invalid
from baton_gateway.limits import MAX_SCHEMA_BYTES, MAX_SCHEMA_MEMBERS, MAX_SCHEMA_WIDTH
from baton_gateway.parsers.reasoning import CLOSE, OPEN, Thinking
from baton_gateway.parsers.tools import Schemas

# Given free whitespace, a small model may write nothing else until it runs out of tokens. Given no line
# breaks, one that would close an object on a new line takes the comma instead, and never ends either.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
# llguidance recurses along `$ref`s, and a chain of a thousand overflows a usual stack and ends the process.
_STACK_BYTES = 512 * 2**20
_STACK_SIZE_LOCK = threading.Lock()  # the size of new stacks is a setting of the whole process


@dataclass(frozen=True)
class Shape:
    """What a reply may be: JSON of the `answer` schema, or calls of `tools`, or either."""

    answer: dict[str, Any] | None = None
    tools: Schemas = field(default_factory=dict)
    many_calls: bool = False
    arguments_key: str = "arguments"


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _reply_rules(shape: Shape) -> list[str]:
    rules, options = [], []
    if shape.answer is not None:
        options.append("answer")
        rules.append(f"answer: {_json(shape.answer)}")
    if shape.tools:
        options.append('call ("\\n" call)*' if shape.many_calls else "call")
        rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(shape.tools))))
    for number, (name, schema) in enumerate(shape.tools.items()):
        # Cut as JSON's own terminals are: the lexer takes the longest match, and never goes back to `answer`.
        terminals = (
            "{",
            '"name"',
            ":",
            " ",
            _literal(name),
            ",",
            " ",
            _literal(shape.arguments_key),
            ":",
            " ",
        )
        head = " ".join(map(_literal, terminals))
        rules.append(f'call_{number}: {head} arguments_{number} "}}"')
        rules.append(f"arguments_{number}: {_json(schema | {'type': 'object'})}")
    return ["reply: " + " | ".join(options), *rules]


def _start_rules(thinking: Thinking, added_tokens: Mapping[str, int]) -> list[str]:
    if thinking == "closed":
        return ["start: reply"]
    # Text in a grammar never matches an added token, which has to be named by its id.
    opening = f"<[{added_tokens[OPEN]}]>" if OPEN in added_tokens else _literal(OPEN)
    if CLOSE in added_tokens:
        rules = [
            f"thought: THOUGHT <[{added_tokens[CLOSE]}]>",
            f"THOUGHT: ANY & ~(ANY {_literal(CLOSE)} ANY)",
        ]
    else:
        rules = [f"thought[lazy]: ANY {_literal(CLOSE)}"]
    start = "thought GAP? reply" if thinking == "open" else f"({opening} thought GAP?)? reply"
    return [f"start: {start}", *rules, "ANY: /(?s:.*)/", "GAP: /\\n{1,2}/"]


def _check_size(schemas: list[dict[str, Any]], param: str) -> None:
    def check(size: int, unit: str, limit: int) -> None:
        if size > limit:
            raise invalid(param, f"The schemas in {param} have {size:,} {unit}, but the limit is {limit:,}.")

    check(sum(len(json.dumps(schema)) for schema in schemas), "bytes", MAX_SCHEMA_BYTES)
    members = 0
    pending: list[Any] = list(schemas)
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            value = [None if key == "enum" and type(child) is list else child for key, child in value.items()]
        if isinstance(value, list):
            check(len(value), "members in one object or list", MAX_SCHEMA_WIDTH)
            members += len(value)
            pending += value
    check(members, "keys and list items", MAX_SCHEMA_MEMBERS)


def _problem(grammar: str) -> str | None:
    limits = LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1, "deep-stack") as thread, _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            check = thread.submit(LLMatcher.validate_grammar_with_warnings, grammar, limits=limits)
        finally:
            threading.stack_size(usual)
    failed, messages = check.result()
    return re.sub(r"^at \d+\(\d+\): ", "", messages[0].splitlines()[0])[:500] if failed else None


def build_grammar(shape: Shape, thinking: Thinking, added_tokens: Mapping[str, int], param: str) -> str:
    """Compiles the grammar to check it, which can take a while: call this off the event loop."""
    _check_size([shape.answer or {}, *shape.tools.values()], param)
    grammar = LLMatcher.grammar_from_lark(
        "\n".join(_start_rules(thinking, added_tokens) + _reply_rules(shape))
    )
    if problem := _problem(grammar):
        raise invalid(param, f"The schema in {param} cannot be enforced: {problem}")
    return grammar
