"""Reads a whole reply in any format: its reasoning, and then its content and the calls in it.

Models slip, and they also write about their own markup. A call after its opening tag is taken at once, and it
streams. Any other is read as a trial, and stays text unless what follows it shows that a call was meant.
"""

from collections.abc import Collection

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_calls
from baton_gateway.parsers.reader import ReplyReader, Sink
from baton_gateway.parsers.reasoning import ReasoningFormat, Thinking
from baton_gateway.parsers.tools import ToolFormat, ToolSchemas

_BEFORE_MENTION = tuple(" `'\"(")  # a tag that follows one of these is a word in a sentence


class _Text:
    """Passes text on, but holds back the whitespace at its end, which is dropped if markup follows."""

    def __init__(self, sink: Sink):
        self._sink = sink
        self._gap: list[str] = []
        self.last_character = ""

    @property
    def is_at_line_start(self) -> bool:
        return self.last_character in ("", "\n")

    def add(self, text: str) -> None:
        if words := text.rstrip():
            self._sink("".join(self._gap) + words)
            self._gap.clear()
        self._gap.append(text[len(words) :])
        self.last_character = text[-1:] or self.last_character

    def flush(self) -> None:
        self._sink("".join(self._gap))
        self._gap.clear()

    def drop_gap(self) -> None:
        self._gap.clear()
        self.last_character = ""


class ReplyReading:
    def __init__(
        self,
        reader: ReplyReader,
        reasoning: ReasoningFormat | None,
        form: ToolFormat,
        tools: ToolSchemas,
        strict_tools: Collection[str],
    ):
        self._reader = reader
        self._reasoning = reasoning
        self._form = form
        self._context = CallContext(tools, form.ends)
        self._openings = form.openings if tools else ()
        # A grammar constrains only calls that are opened properly, so a strict tool is called no other way.
        lenient = {name: schema for name, schema in tools.items() if name not in strict_tools}
        self._doubtful = CallContext(lenient, form.ends, only_offered=True)
        starts = {start.replace("NAME", name) for start in form.unopened for name in lenient}
        self._unopened_tags = tuple(start for start in form.unopened if start.startswith("<") and lenient)
        self._unopened_lines = tuple(sorted(starts.difference(self._unopened_tags)))
        self._stray_tags = reasoning.stray_tags if reasoning else ()

    async def read(self, thinking: Thinking, *, is_constrained: bool) -> None:
        """Read the reply. If a grammar constrains the content, a tag inside it is just text."""
        reader, reasoning, form = self._reader, self._reasoning, self._form
        if reasoning and (
            thinking == "open" or (thinking == "possible" and await self._skip(reasoning.opening))
        ):
            await self._read_reasoning(reasoning)
        if self._context.schemas and form.read_reply:
            await form.read_reply(reader, self._context)
        elif reasoning and reasoning.read_answer:
            await reasoning.read_answer(reader)
        elif not is_constrained:
            await self._read_free_answer()
        elif self._openings and await reader.sees(self._openings[0]):
            await self._read_content(())
        elif self._context.schemas and not self._openings:
            await self._read_bare_calls()

    async def _read_free_answer(self) -> None:
        closings: tuple[str, ...] = ()
        if reasoning := self._reasoning:
            while await self._skip(reasoning.closing):  # written twice, or after the prompt had it
                await self._reader.read_while(reasoning.padding)
            if reasoning.answer_tags and await self._skip(reasoning.answer_tags[0]):
                closings = reasoning.answer_tags[1:]
        if self._context.schemas and self._form.allows_bare:
            await self._read_bare_calls()
        if self._openings or self._stray_tags or closings:
            await self._read_content(closings)

    async def _skip(self, tag: str) -> bool:
        """Read whitespace and then `tag`, or nothing if the tag is not there."""
        with self._reader.trial() as trial:
            gap = await self._reader.skip_space()
            trial.keep = await self._reader.consume(tag)
            is_partial = self._reader.is_cut_off and trial.text != gap
            trial.keep |= is_partial
        return trial.keep and not is_partial

    async def _read_to_markup(self, text: _Text, tags: tuple[str, ...]) -> str | None:
        """Read text up to a tag, which is returned, or up to a line that may be a call, which gives ""."""
        reader, lines = self._reader, self._unopened_lines
        markers = (*tags, *self._openings, *self._unopened_tags, *(["\n"] if lines else []))
        while not (lines and text.is_at_line_start and await reader.sees_any(lines)):
            if (marker := await reader.read_up_to(markers, text.add)) != "\n":
                return marker
            text.add(await reader.read_character())
        return ""

    async def _read_reasoning(self, reasoning: ReasoningFormat) -> None:
        reader, text = self._reader, _Text(self._reader.emit_reasoning)
        reader.thinking = True
        repeats = (reasoning.opening, *(tag for tag in self._stray_tags if tag != reasoning.closing))
        await reader.read_while(reasoning.padding)
        while await reader.consume(*repeats):
            await reader.read_while(reasoning.padding)
        ends = (reasoning.closing, *reasoning.other_ends)
        tried_until = 0  # text is tried as a call only once, which keeps the time linear
        while (marker := await self._read_to_markup(text, ends)) is not None and marker not in ends:
            if reader.offset >= tried_until:
                with reader.trial() as trial:
                    trial.keep = await self._read_final_calls() and reasoning.closing not in trial.text
                    tried_until = reader.offset
                if trial.keep:
                    break
            text.add(await reader.read_character())
        await reader.consume(reasoning.closing)
        reader.thinking = False
        await reader.read_while(reasoning.padding)

    async def _read_final_calls(self) -> bool:
        """Whether whole calls end the reply. A call that more reasoning follows is only a draft."""
        reader, form = self._reader, self._form
        num_calls = reader.num_calls
        while await reader.peek():
            is_opened = await form.read_opening(reader)
            if not is_opened and not await reader.sees_any(self._unopened_tags + self._unopened_lines):
                return False
            if not await form.read_calls(reader, self._doubtful):
                return False
            if not (await form.read_closing(reader) or is_opened or form.has_inner_markup):
                return False
        return reader.num_calls > num_calls and not reader.is_truncated

    async def _read_content(self, closings: tuple[str, ...]) -> None:
        """Read content and calls to the end of the reply. The first of `closings` to come is left out."""
        reader, text = self._reader, _Text(self._reader.emit_content)
        tried_until = 0
        while (marker := await self._read_to_markup(text, closings + self._stray_tags)) is not None:
            if marker in self._openings:
                await self._read_opened_calls(text)
            elif marker in closings:
                await reader.consume(marker)
                closings = ()
            elif marker in self._stray_tags:
                await self._read_stray_tag(text, marker)
            elif reader.offset < tried_until:
                text.add(await reader.read_character())
            else:
                with reader.trial() as trial:
                    is_call = await self._read_unopened_calls(text.is_at_line_start)
                    # An opening in the arguments means that they ran on from a mention into a real call.
                    trial.keep = is_call and not any(opening in trial.text for opening in self._openings)
                    tried_until = reader.offset
                if trial.keep:
                    text.drop_gap()
                else:
                    text.add(await reader.read_character())
        text.flush()

    async def _read_stray_tag(self, text: _Text, tag: str) -> None:
        reader, reasoning = self._reader, self._reasoning
        assert reasoning
        if text.last_character in _BEFORE_MENTION:
            self._stray_tags = ()  # the reply is about these tags, so the later ones are text too
        elif await reader.consume(reasoning.opening):
            await self._read_reasoning(reasoning)
        else:
            await reader.consume(tag)

    async def _read_opened_calls(self, text: _Text) -> None:
        reader, form = self._reader, self._form
        reader.checkpoint()
        await form.read_opening(reader)
        is_whole = await form.read_calls(reader, self._context)
        if (read := reader.end_checkpoint()) and not is_whole:
            text.add(read)
        else:
            text.drop_gap()
            await form.read_closing(reader)  # models sometimes end their turn without it

    async def _read_unopened_calls(self, is_at_line_start: bool) -> bool:
        """Whether calls follow, and then their closing. With inner markup, the reply's end will do."""
        reader, form = self._reader, self._form
        is_whole = await form.read_calls(reader, self._doubtful)
        if is_whole and await form.read_closing(reader):
            return True
        is_last = is_whole and (not await reader.peek() or await reader.sees_any(self._openings))
        return form.has_inner_markup and is_at_line_start and (is_last or reader.is_cut_off)

    async def _read_bare_calls(self) -> None:
        """Read the JSON calls that begin a reply with no opening. Each must name an offered tool."""
        reader = self._reader
        context = self._context.in_doubt()
        reader.checkpoint()
        await reader.skip_space()
        while await reader.peek() in ("{", "["):
            await read_json_calls(reader, context)
            if text := reader.end_checkpoint():
                reader.unread(text)
                return
            await self._form.read_closing(reader)
            await reader.read_while(r"[;,\s]")
            reader.checkpoint()
        reader.unread(reader.end_checkpoint())
