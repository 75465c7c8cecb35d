"""Builds the llguidance grammar of a reply: optional reasoning, then constrained content or tool calls."""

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
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat, Thinking
from baton_gateway.parsers.reply import ReplyReading
from baton_gateway.parsers.schemas import Schema, check_size, close_objects, enforceable
from baton_gateway.parsers.tools import ToolFormat, ToolSchemas
from baton_gateway.text.tokenizer import Tokenizer

# llguidance recurses along `$ref`s, and a chain of a thousand would overflow a default stack.
_STACK_BYTES = 512 * 2**20
_STACK_SIZE_LOCK = threading.Lock()  # the size of new stacks is a setting of the whole process
# Otherwise llguidance tokenizes fixed text itself, and turns text that looks like a special token into one.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_GAP = r"/\n{1,2}/?"
_BARE_CALL = rf'/\s*(\[\s*)?\{{\s*"({"|".join(CALL_KEYS)})"(?s:.*)/'


@dataclass(frozen=True)
class OutputConstraint:
    """What the content must match: a JSON schema, or a grammar in Lark. `param` is its request field."""

    param: str
    form: Schema | str
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What a reply may contain. It determines both the grammar and the parser."""

    constraint: OutputConstraint | None = None
    free_text: bool = False  # unconstrained content is allowed, also before calls
    tools: ToolSchemas = field(default_factory=dict)
    strict_tools: Collection[str] = ()
    parallel_calls: bool = False
    tool_format: ToolFormat = DEFAULT_TOOL_FORMAT
    reasoning: ReasoningFormat | None = None
    thinking: Thinking = "closed"

    async def read(self, reader: ReplyReader) -> None:
        reading = ReplyReading(reader, self.reasoning, self.tool_format, self.tools, self.strict_tools)
        await reading.read(self.thinking, is_constrained=self.constraint is not None)


class _GrammarBuilder:
    def __init__(self, shape: ReplyShape, tokenizer: Tokenizer):
        self._shape = shape
        self._lark = Lark(tokenizer)
        self.unenforced: list[str] = []

    def grammar(self) -> str:
        shape = self._shape
        grammars: list[dict[str, Any]] = [{"lark_grammar": _OPTIONS + self._lark.source(self._start())}]
        if shape.constraint and isinstance(shape.constraint.form, str):
            grammars.append({"name": "answer", "lark_grammar": shape.constraint.form})
        return json.dumps({"grammars": grammars}, ensure_ascii=False)

    def _start(self) -> str:
        lark, form, thinking = self._lark, self._shape.reasoning, self._shape.thinking
        if form is None or thinking == "closed":
            return self._reply("")
        reply = self._reply(lark.exact(form.before_answer))
        text = lark.text_without((form.opening, form.closing))
        thought = f"{lark.text_through(form.closing, text)} {lark.exact(form.after) or _GAP}"
        if thinking == "open":
            return f"{thought} {reply}"
        opening = lark.exact(form.opening)
        if opening == literal(form.opening):
            opening = lark.rule(rf"/\n?/ {opening}", lazy=True)
        return f"({opening} {thought})? {reply}"

    def _reply(self, before_answer: str) -> str:
        shape, lark, form = self._shape, self._lark, self._shape.tool_format
        options = [f"{before_answer} {self._content(shape.constraint)}"] if shape.constraint else []
        if shape.free_text:
            text = lark.text_without(form.openings, _BARE_CALL if form.allows_bare else None)
            options.append(f"{before_answer} {text}?")
            options += [f"{lark.text_through(opening, text)} {self._calls()}" for opening in form.openings]
            if form.allows_bare or not form.openings:
                options.append(self._calls(bare=form.allows_bare))
        elif shape.tools:
            options.append(f"{lark.exact(''.join(form.openings[:1]))} {self._calls()}")
        return lark.rule(" | ".join(options))

    def _content(self, constraint: OutputConstraint) -> str:
        if isinstance(constraint.form, str):
            return "@answer"
        schema = self._enforceable(constraint.form, constraint.strict)
        return self._lark.json(schema, strict=constraint.strict)

    def _calls(self, *, bare: bool = False) -> str:
        shape, lark, form = self._shape, self._lark, self._shape.tool_format
        like_json = shape.constraint is not None and not form.openings

        def any_call(prefix: str) -> str:
            rules = [
                call_rule(lark, form, prefix, name, schema, strict=strict, like_json=like_json)
                for name, schema, strict in tools
            ]
            return lark.rule(" | ".join(rules))

        tools = [self._tool(name) for name in shape.tools]
        allows_more = shape.parallel_calls and form.between is not None
        others = f"({lark.exact(form.between or '')} {any_call('')})*" if allows_more else ""
        # The first call includes its prefix, so that it is a longer match than free text that starts alike.
        return f"{any_call(form.first)} {others} {lark.exact(form.last + ('' if bare else form.closing))}"

    def _tool(self, name: str) -> tuple[str, Schema, bool]:
        strict = name in self._shape.strict_tools
        if self._shape.free_text and not strict:  # only the tool's name is constrained
            return name, {"type": "object"}, False
        schema = self._enforceable(self._shape.tools[name], strict)
        close_objects(schema)
        return name, schema, strict

    def _enforceable(self, schema: Schema, strict: bool) -> Schema:
        schema, unenforced = enforceable(schema, strict=strict)
        self.unenforced += unenforced
        return schema


def _validate(grammar: str) -> tuple[bool, list[str]]:
    limits = LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1, "deep-stack") as thread, _STACK_SIZE_LOCK:
        default_size = threading.stack_size(_STACK_BYTES)
        try:
            check = thread.submit(LLMatcher.validate_grammar_with_warnings, grammar, limits=limits)
        finally:
            threading.stack_size(default_size)
    return check.result()


def _error_cause(message: str) -> str:
    """Shorten an llguidance error, and remove its excerpt of the grammar that Baton generated."""
    cause = re.split(r"\n +\d+ \| ", message)[0]
    return " ".join(re.sub(r"at \d+\(\d+\): ", "", cause).split())[:500]


def build_grammar(shape: ReplyShape, tokenizer: Tokenizer) -> str:
    """Build a grammar, and compile it to check it. That can be slow, so call this off the event loop."""
    param = shape.constraint.param if shape.constraint else "tools"
    forms = [*([shape.constraint.form] if shape.constraint else []), *shape.tools.values()]
    check_size([{"": form} if isinstance(form, str) else form for form in forms], param)
    builder = _GrammarBuilder(shape, tokenizer)
    grammar = builder.grammar()
    failed, messages = _validate(grammar)
    if failed:
        raise invalid(param, f"The constraint in {param} cannot be enforced: {_error_cause(messages[0])}")
    # Given no tokenizer, llguidance also warns that it could not check the special tokens.
    causes = [_error_cause(message) for message in messages if "no tokenizer" not in message]
    if unenforced := sorted({*builder.unenforced, *causes}):
        warn_once(f"Not enforced in {param}, which is not strict: {quoted('; '.join(unenforced), 300)}")
    return grammar
