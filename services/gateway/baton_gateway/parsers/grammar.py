"""The grammar of a reply: optional reasoning, then an answer of some form, or tool calls."""

import json
import re
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from baton_gateway.errors import invalid, quoted
from baton_gateway.notices import warn_once
from baton_gateway.parsers.call_rules import call_rule
from baton_gateway.parsers.formats import DEFAULT_TOOL_FORMAT
from baton_gateway.parsers.json_calls import CALL_KEYS
from baton_gateway.parsers.lark import Lark, literal
from baton_gateway.parsers.reasoning import ReasoningFormat, Thinking
from baton_gateway.parsers.schemas import Schema, check_size, close_objects, enforceable
from baton_gateway.parsers.tools import Schemas, ToolFormat
from baton_gateway.text.tokenizer import Tokenizer

# llguidance recurses along `$ref`s, and a chain of a thousand overflows a usual stack and ends the process.
_STACK_BYTES = 512 * 2**20
_STACK_SIZE_LOCK = threading.Lock()  # the size of new stacks is a setting of the whole process
# Otherwise llguidance tokenizes fixed text itself, and turns text that looks like a special token into one.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_GAP = r"/\n{1,2}/?"
_BARE_CALL = rf'/\s*(\[\s*)?\{{\s*"({"|".join(CALL_KEYS)})"(?s:.*)/'


@dataclass(frozen=True)
class OutputConstraint:
    """What the content must be: JSON of a schema, or text of a grammar in Lark."""

    param: str
    form: Schema | str
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What a reply may be: an `answer`, or calls of `tools`, or either."""

    answer: OutputConstraint | None = None
    free_text: bool = False  # in place of an answer, and before calls
    tools: Schemas = field(default_factory=dict)
    strict_tools: Collection[str] = ()
    many_calls: bool = False
    tool_format: ToolFormat = DEFAULT_TOOL_FORMAT
    reasoning: ReasoningFormat | None = None
    thinking: Thinking = "closed"


class _Builder:
    def __init__(self, shape: ReplyShape, tokenizer: Tokenizer):
        self._shape = shape
        self._lark = Lark(tokenizer)
        self.left_out: list[str] = []

    def grammar(self) -> str:
        shape = self._shape
        grammars: list[dict[str, Any]] = [{"lark_grammar": _OPTIONS + self._lark.source(self._start())}]
        if shape.answer and isinstance(shape.answer.form, str):
            grammars.append({"name": "answer", "lark_grammar": shape.answer.form})
        return json.dumps({"grammars": grammars}, ensure_ascii=False)

    def _start(self) -> str:
        lark, form, thinking = self._lark, self._shape.reasoning, self._shape.thinking
        if form is None or thinking == "closed":
            return self._reply("")
        reply = self._reply(lark.spell(form.before_answer))
        text = lark.text_without((form.opening, form.closing))
        thought = f"{lark.text_through(form.closing, text)} {lark.spell(form.after) or _GAP}"
        if thinking == "open":
            return f"{thought} {reply}"
        opening = lark.spell(form.opening)
        if opening == literal(form.opening):
            opening = lark.rule(rf"/\n?/ {opening}", lazy=True)
        return f"({opening} {thought})? {reply}"

    def _reply(self, before_answer: str) -> str:
        shape, lark, form = self._shape, self._lark, self._shape.tool_format
        options = [f"{before_answer} {self._answer(shape.answer)}"] if shape.answer else []
        if shape.free_text:
            text = lark.text_without(form.openings, _BARE_CALL if form.bare else None)
            options.append(f"{before_answer} {text}?")
            options += [f"{lark.text_through(opening, text)} {self._calls()}" for opening in form.openings]
            if form.bare or not form.openings:
                options.append(self._calls(bare=form.bare))
        elif shape.tools:
            options.append(f"{lark.spell(''.join(form.openings[:1]))} {self._calls()}")
        return lark.rule(" | ".join(options))

    def _answer(self, answer: OutputConstraint) -> str:
        if isinstance(answer.form, str):
            return "@answer"
        return self._lark.json(self._enforceable(answer.form, answer.strict), strict=answer.strict)

    def _calls(self, *, bare: bool = False) -> str:
        shape, lark, form = self._shape, self._lark, self._shape.tool_format
        like_json = shape.answer is not None and not form.openings

        def any_call(prefix: str) -> str:
            return lark.rule(
                " | ".join(
                    call_rule(lark, form, prefix, name, schema, strict=strict, like_json=like_json)
                    for name, schema, strict in tools
                )
            )

        tools = [self._tool(name) for name in shape.tools]
        more = shape.many_calls and form.between is not None
        others = f"({lark.spell(form.between or '')} {any_call('')})*" if more else ""
        # The first call takes in what precedes it, so as to outlast free text that begins the same way.
        return f"{any_call(form.first)} {others} {lark.spell(form.last + ('' if bare else form.closing))}"

    def _tool(self, name: str) -> tuple[str, Schema, bool]:
        strict = name in self._shape.strict_tools
        if self._shape.free_text and not strict:  # only its name is bound
            return name, {"type": "object"}, False
        schema = self._enforceable(self._shape.tools[name], strict)
        close_objects(schema)
        return name, schema, strict

    def _enforceable(self, schema: Schema, strict: bool) -> Schema:
        schema, left_out = enforceable(schema, strict=strict)
        self.left_out += left_out
        return schema


def _validate(grammar: str) -> tuple[bool, list[str]]:
    limits = LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1, "deep-stack") as thread, _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            check = thread.submit(LLMatcher.validate_grammar_with_warnings, grammar, limits=limits)
        finally:
            threading.stack_size(usual)
    return check.result()


def _cause(message: str) -> str:
    """Without the excerpt of Baton's own grammar that follows it."""
    cause = re.split(r"\n +\d+ \| ", message)[0]
    return " ".join(re.sub(r"at \d+\(\d+\): ", "", cause).split())[:500]


def build_grammar(shape: ReplyShape, tokenizer: Tokenizer) -> str:
    """Compiles the grammar to check it, which can take a while: call this off the event loop."""
    param = shape.answer.param if shape.answer else "tools"
    answers = [shape.answer.form] if shape.answer else []
    check_size(
        [{"": form} if isinstance(form, str) else form for form in (*answers, *shape.tools.values())], param
    )
    builder = _Builder(shape, tokenizer)
    grammar = builder.grammar()
    failed, messages = _validate(grammar)
    if failed:
        raise invalid(param, f"The constraint in {param} cannot be enforced: {_cause(messages[0])}")
    if left_out := sorted({*builder.left_out, *map(_cause, messages)}):
        warn_once(f"Not enforced in {param}, which is not strict: {quoted('; '.join(left_out), 300)}")
    return grammar
