"""Everything that the gateway knows about the model, read once from its folder."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from baton_gateway.generation_config import GenerationConfig, read_generation_config
from baton_gateway.parsers.formats import DEFAULT_TOOL_FORMAT, REASONING_FORMATS, TOOL_FORMATS, pick
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat
from baton_gateway.settings import GatewaySettings
from baton_gateway.text.escaping import Escaper
from baton_gateway.text.prompter import Prompter
from baton_gateway.text.template import ChatTemplate, find_sources
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.identity import Identity
from baton_wire.metadata import digest

log = logging.getLogger(__name__)

_CONTROL_TOKEN = re.compile("<[|\uff5c].+")


@dataclass(frozen=True)
class ServedModel:
    name: str
    settings: GatewaySettings
    identity: Identity
    tokenizer: Tokenizer
    prompter: Prompter
    escaper: Escaper  # for all that a client gives to the chat template
    reply_escaper: Escaper  # for the model's past replies, which keep their tags of reasoning and calls
    defaults: GenerationConfig
    eos_tokens: frozenset[int]
    markers: frozenset[int]  # special tokens that the parsers need to see
    tool_format: ToolFormat | None  # None if the template teaches one that Baton does not know
    reasoning: ReasoningFormat | None
    digest: str

    def system_fingerprint(self, worker_fingerprint: str | None) -> str:
        return "fp_" + digest([self.digest, worker_fingerprint])[:16]


def _structure_tokens(tokenizer: Tokenizer, written: str) -> set[str]:
    """The added tokens that give a prompt its structure. `written` is the template and the formats' tags.

    Publishers do not flag all of them as special. Other added tokens, such as Gemma's `<table>`, are text.
    """
    return {
        tag
        for tag in tokenizer.tags
        if tokenizer.added[tag] in tokenizer.special or tag in written or _CONTROL_TOKEN.fullmatch(tag)
    }


def load_model(folder: Path, name: str, settings: GatewaySettings) -> ServedModel:
    tokenizer = Tokenizer(folder)
    template = ChatTemplate(find_sources(folder, settings.chat_template), tokenizer.named_tokens)
    defaults = read_generation_config(folder)
    tool_format = pick(TOOL_FORMATS, settings.tool_call_parser, template.source)
    prompter = Prompter(template, (tool_format or DEFAULT_TOOL_FORMAT).write)
    if not prompter.knows_tools:
        tool_format = tool_format or DEFAULT_TOOL_FORMAT
    reasoning = pick(REASONING_FORMATS, settings.reasoning_parser, template.source)
    markers = " ".join(one.markers for one in (tool_format, reasoning) if one)
    structure = (
        _structure_tokens(tokenizer, template.source + markers) if settings.split_special_tokens else set()
    )
    # Where reasoning is a message of its own, as in Harmony, its tags would begin a new turn.
    reply_tags = "" if reasoning and reasoning.after else markers
    after_calls = tokenizer.added.get(tool_format.end_of_turn or "") if tool_format else None
    eos = frozenset(
        token
        for token in (*defaults.eos_tokens, tokenizer.named_id("eos_token"), after_calls)
        if token is not None
    )
    if changed := defaults.changes():
        log.info("Sampling defaults from generation_config.json: %s", changed)
    names = [one.names[0] if one else "none" for one in (tool_format, reasoning)]
    log.info("Format of tool calls: %s. Of reasoning: %s.", *names)
    return ServedModel(
        name=settings.served_model_name or name,
        settings=settings,
        identity=Identity.read(folder),
        tokenizer=tokenizer,
        prompter=prompter,
        escaper=Escaper(structure),
        reply_escaper=Escaper({tag for tag in structure if tag not in reply_tags}),
        defaults=defaults,
        eos_tokens=eos,
        markers=frozenset(tokenizer.specials_in(markers)),
        tool_format=tool_format,
        reasoning=reasoning,
        digest=digest(
            [
                tokenizer.digest,
                tokenizer.named_tokens,
                template.source,
                changed,
                sorted(eos),
                names,
                settings.logprobs_mode,
                settings.default_chat_template_kwargs,
                settings.split_special_tokens,
            ]
        ),
    )
