"""The request fields that constrain the output: `response_format` and vLLM's `structured_outputs`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from msgspec import Meta

from baton_gateway.api.body import parse_object
from baton_gateway.errors import invalid, required
from baton_gateway.limits import MAX_SCHEMA_BYTES
from baton_gateway.parsers.grammar import OutputConstraint
from baton_gateway.parsers.lark import literal

GrammarSource = Annotated[str, Meta(max_length=MAX_SCHEMA_BYTES)]
Alternatives = Annotated[list[str], Meta(min_length=1)]
FormatKind = Literal["text", "json_object", "json_schema"]


def json_constraint(
    param: str, kind: FormatKind, schema: dict[str, Any] | None, strict: bool | None, schema_path: str
) -> OutputConstraint | None:
    if kind != "json_schema":
        return OutputConstraint(param, {"type": "object"}) if kind == "json_object" else None
    return OutputConstraint(param, required(schema, f"{param}.{schema_path}"), bool(strict))


def grammar_constraint(param: str, source: str) -> OutputConstraint:
    """Accept a grammar in Lark, or in llama.cpp's GBNF."""
    try:
        return OutputConstraint(param, any_to_lark(source))
    except Exception as error:  # the converter raises nothing narrower
        raise invalid(param, f"{param} is neither Lark nor GBNF: {str(error)[:300]}") from None


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: FormatKind
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put the schema

    def constraint(self) -> OutputConstraint | None:
        spec = self.json_schema or JsonSchema(self.schema, strict=True)
        kind = self.type if self.schema is None else "json_schema"
        return json_constraint("response_format", kind, spec.schema, spec.strict, "json_schema.schema")


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's structured outputs. Options that Baton lacks accept only the value that leaves them off."""

    json: GrammarSource | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: GrammarSource | None = None
    choice: Alternatives | None = None
    grammar: GrammarSource | None = None
    disable_fallback: bool | None = None
    disable_any_whitespace: Literal[False] | None = None
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None

    def constraints(self, prefix: str) -> Iterator[OutputConstraint]:
        """`prefix` goes before each field's name in errors."""
        if self.json is not None:
            param = f"{prefix}json"
            schema = parse_object(self.json, param) if isinstance(self.json, str) else self.json
            yield OutputConstraint(param, schema, strict=True)
        if self.json_object:
            yield OutputConstraint(f"{prefix}json_object", {"type": "object"})
        if self.regex is not None:
            yield OutputConstraint(f"{prefix}regex", f"start: /{regex_to_lark(self.regex)}/")
        if self.choice is not None:
            options = " | ".join(map(literal, self.choice))
            yield OutputConstraint(f"{prefix}choice", f"start: ANY\nANY: {options}")
        if self.grammar is not None:
            yield grammar_constraint(f"{prefix}grammar", self.grammar)
