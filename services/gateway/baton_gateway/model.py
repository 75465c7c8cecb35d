"""Everything that the gateway knows about the model, read once from its folder."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from baton_gateway.parsers.formats import TOOL_FORMATS, detect_tool_format
from baton_gateway.parsers.reasoning import CLOSE, OPEN
from baton_gateway.parsers.tools import ToolFormat
from baton_gateway.settings import GatewaySettings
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
    identity: Identity
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: Defaults
    eos_tokens: frozenset[int]
    hidden_tokens: frozenset[int]  # give no text
    tool_format: ToolFormat | None
    auto_tool_choice: bool
    reasons: bool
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
    tokenizer = Tokenizer(folder)
    template = ChatTemplate(find_sources(folder, settings.chat_template), tokenizer.named_tokens)
    defaults = _read_defaults(folder)
    listed = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
    eos = frozenset(token for token in (*listed, tokenizer.named_id("eos_token")) if token is not None)
    format_name = settings.tool_call_parser or detect_tool_format(template.source)
    tool_format = TOOL_FORMATS[format_name] if format_name else None
    reasons = bool(settings.reasoning_parser) or OPEN in template.source or CLOSE in template.source
    markers = (*(tool_format.markers if tool_format else ()), *((OPEN, CLOSE) if reasons else ()))
    changed = {
        field: getattr(defaults, field)
        for field in Defaults.__struct_fields__
        if field != "eos_token_id" and getattr(defaults, field) != getattr(Defaults(), field)
    }
    if changed:
        log.info("Sampling defaults from generation_config.json: %s", changed)
    if format_name or reasons:
        log.info("Tool calls: %s. Reasoning: %s.", format_name or "none", "parsed" if reasons else "none")
    return ServedModel(
        name=settings.served_model_name or name,
        identity=Identity.read(folder),
        tokenizer=tokenizer,
        template=template,
        defaults=defaults,
        eos_tokens=eos,
        hidden_tokens=tokenizer.special - {tokenizer.added.get(marker) for marker in markers},
        tool_format=tool_format,
        auto_tool_choice=settings.enable_auto_tool_choice,
        reasons=reasons,
        digest=digest(
            [
                tokenizer.digest,
                tokenizer.named_tokens,
                template.source,
                changed,
                sorted(eos),
                format_name,
                reasons,
            ]
        ),
    )
