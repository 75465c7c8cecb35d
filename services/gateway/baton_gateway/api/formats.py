"""The fields that shape a reply: response formats, other constraints, tools and reasoning."""

from typing import Annotated, Any, Literal

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from msgspec import Meta

from baton_gateway.api.body import parse_object
from baton_gateway.errors import ApiError, invalid, quoted, required
from baton_gateway.limits import MAX_SCHEMA_BYTES
from baton_gateway.parsers.grammar import OutputConstraint
from baton_gateway.parsers.lark import literal

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Source = Annotated[str, Meta(max_length=MAX_SCHEMA_BYTES)]
FormatKind = Literal["text", "json_object", "json_schema"]
ToolMode = Literal["none", "auto", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def json_answer(
    param: str, kind: FormatKind, schema: dict[str, Any] | None, strict: bool | None, schema_path: str
) -> OutputConstraint | None:
    if kind != "json_schema":
        return OutputConstraint(param, {"type": "object"}) if kind == "json_object" else None
    return OutputConstraint(param, required(schema, f"{param}.{schema_path}"), bool(strict))


def grammar_answer(param: str, source: str) -> OutputConstraint:
    """From Lark, or from llama.cpp's GBNF."""
    try:
        return OutputConstraint(param, any_to_lark(source))
    except Exception as error:  # the converter raises nothing narrower
        raise invalid(param, f"{param} is neither Lark nor GBNF: {str(error)[:300]}") from None


def only_answer(answers: list[OutputConstraint | None]) -> OutputConstraint | None:
    given = [answer for answer in answers if answer]
    if len(given) > 1:
        raise invalid(given[1].param, f"Give either {given[0].param} or {given[1].param}.")
    return given[0] if given else None


def only_hosted_tools(kind: str) -> ApiError:
    """An agent does without hosted tools if it has others. Alone, their results would be made up."""
    message = f"Baton runs no tools itself, and the request offers only such tools: {quoted(kind)} is one."
    return invalid("tools", f"{message} Offer a function in its place.", "unsupported_parameter")


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: FormatKind
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's place for it

    def answer(self) -> OutputConstraint | None:
        given = self.json_schema or JsonSchema(self.schema, strict=True)
        kind = self.type if self.schema is None else "json_schema"
        return json_answer("response_format", kind, given.schema, given.strict, "json_schema.schema")


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's. Those that may only be empty are options that Baton does not have."""

    json: Source | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: Source | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: Source | None = None
    disable_fallback: bool | None = None
    disable_any_whitespace: Literal[False] | None = None
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None

    def answers(self) -> list[OutputConstraint | None]:
        def param(name: str) -> str:
            return f"structured_outputs.{name}"

        answers: list[OutputConstraint | None] = []
        if self.json is not None:
            schema = parse_object(self.json, param("json")) if isinstance(self.json, str) else self.json
            answers.append(OutputConstraint(param("json"), schema, strict=True))
        if self.json_object:
            answers.append(OutputConstraint(param("json_object"), {"type": "object"}))
        if self.regex is not None:
            answers.append(OutputConstraint(param("regex"), f"start: /{regex_to_lark(self.regex)}/"))
        if self.choice is not None:
            answers.append(
                OutputConstraint(param("choice"), f"start: ANY\nANY: {' | '.join(map(literal, self.choice))}")
            )
        if self.grammar is not None:
            answers.append(grammar_answer(param("grammar"), self.grammar))
        return answers


class Function(msgspec.Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        given = {key: getattr(self.function, key) for key in ("name", "description", "parameters")}
        return {
            "type": "function",
            "function": {key: value for key, value in given.items() if value is not None},
        }


class FunctionName(msgspec.Struct):
    name: Name


class NamedTool(msgspec.Struct):
    type: Literal["function"]
    function: FunctionName
