"""Everything that the gateway knows about the model, read once from its folder."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from baton_gateway.generation_config import GenerationConfig, read_generation_config
from baton_gateway.images.vision import Vision, read_vision
from baton_gateway.parsers.formats import DEFAULT_TOOL_FORMAT, REASONING_FORMATS, TOOL_FORMATS, pick_format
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
    names: tuple[str, ...]
    settings: GatewaySettings
    identity: Identity
    tokenizer: Tokenizer
    template: ChatTemplate
    prompter: Prompter
    escaper: Escaper  # for everything that a client passes to the chat template
    reply_escaper: Escaper  # for past assistant messages, which keep their reasoning and tool-call tags
    defaults: GenerationConfig
    eos_tokens: frozenset[int]
    markers: frozenset[int]  # special tokens that the parsers need to see
    tool_format: ToolFormat | None  # None if the template uses a format that Baton does not know
    reasoning: ReasoningFormat | None
    vision: Vision | None
    digest: str  # of everything in the gateway that can change an answer
    adapter: str = ""  # the digest of a LoRA adapter, in the copy of the model that a request for it gets

    @property
    def name(self) -> str:
        """The name in responses, metrics and logs. Requests may use any of `names`."""
        return self.names[0]

    def system_fingerprint(self, worker_fingerprint: str | None) -> str:
        weights = digest([worker_fingerprint, self.adapter]) if self.adapter else worker_fingerprint
        return "fp_" + digest([self.digest, weights])[:16]


def _structure_tokens(tokenizer: Tokenizer, markup: str) -> set[str]:
    """Return the added tokens that structure a prompt. `markup` is the template and the formats' tags.

    Publishers do not flag all of them as special. Other added tokens, such as Gemma's `<table>`, are text.
    """
    return {
        tag
        for tag in tokenizer.tags
        if tokenizer.added[tag] in tokenizer.special or tag in markup or _CONTROL_TOKEN.fullmatch(tag)
    }


def load_model(folder: Path, name: str, settings: GatewaySettings) -> ServedModel:
    tokenizer = Tokenizer(folder)
    template = ChatTemplate(find_sources(folder, settings.chat_template), tokenizer.named_tokens)
    defaults = read_generation_config(folder)
    tool_format = pick_format(TOOL_FORMATS, settings.tool_call_parser, template.source)
    prompter = Prompter(template, (tool_format or DEFAULT_TOOL_FORMAT).write)
    if not prompter.knows_tools:
        tool_format = tool_format or DEFAULT_TOOL_FORMAT
    reasoning = pick_format(REASONING_FORMATS, settings.reasoning_parser, template.source)
    markers = " ".join(each.markers for each in (tool_format, reasoning) if each)
    tags = _structure_tokens(tokenizer, template.source + markers) if settings.split_special_tokens else set()
    max_images = 0 if settings.language_model_only else settings.limit_mm_per_prompt
    vision = read_vision(
        folder, tokenizer, max_images, settings.allowed_media_domains, settings.mm_processor_kwargs
    )
    tags |= vision.placeholder_tokens if vision else set()
    # Where reasoning is a message of its own, as in Harmony, its tags would begin a new turn.
    reply_tags = "" if reasoning and reasoning.after else markers
    end_of_calls = tokenizer.added.get(tool_format.end_of_turn or "") if tool_format else None
    eos_candidates = (*defaults.eos_tokens, tokenizer.named_id("eos_token"), end_of_calls)
    eos = frozenset(token for token in eos_candidates if token is not None)
    if changed := defaults.non_defaults():
        log.info("Sampling defaults from generation_config.json: %s", changed)
    names = [each.names[0] if each else "none" for each in (tool_format, reasoning)]
    log.info("Format of tool calls: %s. Of reasoning: %s.", *names)
    return ServedModel(
        names=tuple(dict.fromkeys(settings.served_model_name)) or (name,),
        settings=settings,
        identity=Identity.read(folder),
        tokenizer=tokenizer,
        template=template,
        prompter=prompter,
        escaper=Escaper(tags),
        reply_escaper=Escaper({tag for tag in tags if tag not in reply_tags}),
        defaults=defaults,
        eos_tokens=eos,
        markers=frozenset(tokenizer.specials_in(markers)),
        tool_format=tool_format,
        reasoning=reasoning,
        vision=vision,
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
                *(vision.describe() if vision else ()),
            ]
        ),
    )
