"""Everything that the gateway knows about the model, read once from its folder."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from baton_gateway.parsers.formats import DEFAULT_TOOL_FORMAT, REASONING_FORMATS, TOOL_FORMATS, pick
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat
from baton_gateway.settings import GatewaySettings
from baton_gateway.text.prompter import Prompter
from baton_gateway.text.template import ChatTemplate, find_sources
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.folder import read_config, read_object
from baton_wire.identity import Identity
from baton_wire.metadata import digest
from baton_wire.settings import StartupError

log = logging.getLogger(__name__)

Temperature = Annotated[float, Meta(ge=0, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]


class Defaults(msgspec.Struct, frozen=True):
    """From `generation_config.json`. Its length limits are left out: they would cut answers short unseen."""

    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    eos_token_id: int | list[int] = []


@dataclass(frozen=True)
class ServedModel:
    name: str
    settings: GatewaySettings
    identity: Identity
    tokenizer: Tokenizer
    prompter: Prompter
    defaults: Defaults
    eos_tokens: frozenset[int]
    markers: frozenset[int]  # special tokens that the parsers need to see
    tool_format: ToolFormat | None  # None if the template teaches one that Baton does not know
    reasoning: ReasoningFormat | None
    digest: str

    def system_fingerprint(self, worker_fingerprint: str | None) -> str:
        return "fp_" + digest([self.digest, worker_fingerprint])[:16]


def _read_defaults(folder: Path) -> Defaults:
    path = folder / "generation_config.json"
    values = {name: value for name, value in read_object(path).items() if value is not None}
    if "eos_token_id" not in values and (eos := read_config(folder).get("eos_token_id")) is not None:
        values["eos_token_id"] = eos
    try:
        return msgspec.convert(values, Defaults)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a default that cannot be used: {error}.") from None


def load_model(folder: Path, name: str, settings: GatewaySettings) -> ServedModel:
    tokenizer = Tokenizer(folder, split_special_tokens=settings.split_special_tokens)
    template = ChatTemplate(find_sources(folder, settings.chat_template), tokenizer.named_tokens)
    defaults = _read_defaults(folder)
    listed = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
    tool_format = pick(TOOL_FORMATS, settings.tool_call_parser, template.source)
    prompter = Prompter(template, (tool_format or DEFAULT_TOOL_FORMAT).write)
    if not prompter.knows_tools:
        tool_format = tool_format or DEFAULT_TOOL_FORMAT
    reasoning = pick(REASONING_FORMATS, settings.reasoning_parser, template.source)
    formats = [one for one in (tool_format, reasoning) if one]
    after_calls = tokenizer.added.get(tool_format.end_of_turn or "") if tool_format else None
    eos = frozenset(
        token for token in (*listed, tokenizer.named_id("eos_token"), after_calls) if token is not None
    )
    changed = {
        field: getattr(defaults, field)
        for field in Defaults.__struct_fields__
        if field != "eos_token_id" and getattr(defaults, field) != getattr(Defaults(), field)
    }
    if changed:
        log.info("Sampling defaults from generation_config.json: %s", changed)
    names = [one.names[0] if one else "none" for one in (tool_format, reasoning)]
    log.info("Format of tool calls: %s. Of reasoning: %s.", *names)
    return ServedModel(
        name=settings.served_model_name or name,
        settings=settings,
        identity=Identity.read(folder),
        tokenizer=tokenizer,
        prompter=prompter,
        defaults=defaults,
        eos_tokens=eos,
        markers=frozenset(tokenizer.specials_in(" ".join(one.markers for one in formats))),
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
