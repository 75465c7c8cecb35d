"""Grammars in llguidance's Lark dialect: optional reasoning, then JSON or tool calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from baton_gateway.errors import invalid
from baton_gateway.limits import MAX_SCHEMA_BYTES
from baton_gateway.parsers.reasoning import CLOSE, OPEN, Thinking
from baton_gateway.parsers.tools import Schemas

# Given free whitespace, a small model may write nothing else until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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
        head = _literal(f'{{"name": {_literal(name)}, "{shape.arguments_key}": ')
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


def build_grammar(shape: Shape, thinking: Thinking, added_tokens: Mapping[str, int], param: str) -> str:
    """Compiles the grammar to check it, which can take a while: call this off the event loop."""
    size = sum(len(json.dumps(schema)) for schema in (shape.answer, *shape.tools.values()))
    if size > MAX_SCHEMA_BYTES:
        raise invalid(
            param, f"The schemas in {param} have {size:,} bytes, but the limit is {MAX_SCHEMA_BYTES:,}."
        )
    grammar = LLMatcher.grammar_from_lark(
        "\n".join(_start_rules(thinking, added_tokens) + _reply_rules(shape))
    )
    failed, messages = LLMatcher.validate_grammar_with_warnings(
        grammar, limits=LLParserLimits(verbose_errors=False)
    )
    if failed:
        raise invalid(param, f"The schema in {param} cannot be enforced: {messages[0].splitlines()[0][:500]}")
    return grammar
