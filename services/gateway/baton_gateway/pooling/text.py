"""Turns texts and pairs of texts into an encoder's tokens, as sentence-transformers does."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_config.vocabulary import Vocabulary
from baton_engine.checkpoint.pipeline import PoolingTextFormat
from baton_gateway.errors import invalid, quoted
from baton_gateway.text.template import ChatTemplate, find_sources
from baton_wire.metadata import digest

Texts = str | tuple[str, str]  # a pair is a query and a document


class Tokenized(NamedTuple):
    tokens: list[int]
    token_types: list[int] | None = None
    prompt_length: int = 0  # the leading tokens that are the model's prompt


class TokenizeOptions(NamedTuple):
    template: ChatTemplate | None
    add_special_tokens: bool = True
    prompt: str = ""  # goes before the text, or in a chat template's system message


class PoolingTokenizer:
    def __init__(self, folder: Path, text_format: PoolingTextFormat, chat_template: str | None) -> None:
        """`chat_template` replaces the model's own. That is used only if the model's files say so."""
        self.folder = folder
        self._format = text_format
        vocabulary, config = Vocabulary(folder), read_object(folder / "tokenizer_config.json")
        try:
            self._backend = tokenizers.Tokenizer.from_str(source := vocabulary.to_json())
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"The tokenizer.json in {folder} cannot be loaded: {error}.") from None
        self._backend.no_padding()
        self._backend.no_truncation()
        if text_format.do_lower_case:
            stages = normalizers.Lowercase(), self._backend.normalizer
            self._backend.normalizer = normalizers.Sequence(list(filter(None, stages)))
        self._special = {token.id for token in vocabulary.added if token.special}
        self._named_tokens = vocabulary.named_tokens
        self._side = "left" if config.get("truncation_side") == "left" else "right"
        self._gives_types = "token_type_ids" in (config.get("model_input_names") or ["token_type_ids"])
        has_template = chat_template is not None or text_format.uses_chat_template
        self.template = self.load_template(chat_template) if has_template else None
        settings = asdict(text_format), self._named_tokens, self._side, self._gives_types
        self.digest = digest([hashlib.sha256(source.encode()).hexdigest(), *settings])

    def load_template(self, source: str | None) -> ChatTemplate:
        """Load a template from its text or its file's path, or with None the model's own."""
        if not (sources := find_sources(self.folder, source)):
            raise StartupError(f"The model's files ask for a chat template, but {self.folder} has none.")
        if (template := ChatTemplate(sources, self._named_tokens)).prints_date:
            raise StartupError(
                "The chat template prints the date, so its results would change daily. Edit it."
            )
        return template

    def prompt(self, name: str | None) -> str:
        """Return the model's prompt of this name, or with None its default one."""
        prompts, name = self._format.prompts, self._format.default_prompt_name if name is None else name
        if name is not None and name not in tuple(prompts):
            known = ", ".join(prompts) or "none"
            raise invalid("prompt_name", f"The model has no prompt {quoted(str(name))}. It has: {known}.")
        return "" if name is None else prompts[name]

    def first_prompt(self, *names: str) -> str:
        """Return the first of these prompts that the model has, or else its default one."""
        return self.prompt(next((name for name in names if name in self._format.prompts), None))

    def decode(self, tokens: list[int]) -> str:
        size = self._backend.get_vocab_size()
        if unknown := [token for token in tokens if not 0 <= token < size]:
            raise invalid(None, f"The token id {unknown[0]} is not among the model's {size:,} tokens.")
        return str(self._backend.decode(tokens))

    def encode(self, inputs: Sequence[Texts], options: TokenizeOptions, limit: int | None) -> list[Tokenized]:
        """Tokenize inputs of one kind. With `limit`, a longer one loses text, but none of its markup."""
        if options.template:
            return self._encode_messages(inputs, options.template, options.prompt, limit)
        prompt, is_pair = options.prompt, isinstance(inputs[0], tuple)
        _check_limit(limit, self._backend.num_special_tokens_to_add(is_pair) * options.add_special_tokens)
        prompted = [
            prompt + each if isinstance(each, str) else (prompt + each[0], each[1]) for each in inputs
        ]
        prompt_length = self._prompt_length(options) if prompt else 0
        tokenized = []
        for encoding in self._encode(prompted, options.add_special_tokens):
            tokens, types = encoding.ids, encoding.type_ids if is_pair and self._gives_types else None
            if limit and len(tokens) > limit:
                kept = _kept_positions(encoding, limit, self._side)
                tokens, types = [tokens[at] for at in kept], types and [types[at] for at in kept]
            tokenized.append(Tokenized(tokens, types, prompt_length))
        return tokenized

    def _encode(self, inputs: Sequence[Texts], add_special_tokens: bool) -> list[tokenizers.Encoding]:
        return list(self._backend.encode_batch_fast(inputs, add_special_tokens=add_special_tokens))

    def _prompt_length(self, options: TokenizeOptions) -> int:
        """Count the prompt's tokens, with a special token before them but not the one after them."""
        tokens = self._encode([options.prompt], options.add_special_tokens)[0].ids
        return len(tokens) - (not self._special.isdisjoint(tokens[-1:]))

    def _encode_messages(
        self, inputs: Sequence[Texts], template: ChatTemplate, prompt: str, limit: int | None
    ) -> list[Tokenized]:
        variables = dict(self._format.chat_template_kwargs)
        opens_reply = bool(variables.pop("add_generation_prompt", False))

        def render(texts: Texts) -> str:
            turns = (
                [("user", texts)] if isinstance(texts, str) else [("query", texts[0]), ("document", texts[1])]
            )
            messages = [
                {"role": role, "content": text} for role, text in [("system", prompt)] * bool(prompt) + turns
            ]
            return template.render(messages, None, variables, add_generation_prompt=opens_reply)

        # Inputs that differ only in their last text show where the template puts it.
        probes = [text if isinstance(inputs[0], str) else ("q", text) for text in ("one", "2")]
        one, other, *encoded = (
            each.ids for each in self._encode(list(map(render, [*probes, *inputs])), False)
        )
        if one == other:
            raise invalid(None, "The chat template prints no text. A pair's roles are query and document.")
        ending = _shared_ending(one, other)
        _check_limit(limit, len(ending))
        return [
            Tokenized(tokens[: limit - len(ending)] + ending if limit and len(tokens) > limit else tokens)
            for tokens in encoded
        ]


def _kept_positions(encoding: tokenizers.Encoding, limit: int, side: str) -> list[int]:
    """Choose the tokens that the library's `longest_first` truncation would keep.

    Its own truncation is a setting of the whole tokenizer, so requests would have to take turns with it.
    """
    sources = encoding.sequence_ids  # 0 or 1 for a text's token, and None for the markup around them
    kept = [at for at, source in enumerate(sources) if source is None]
    texts = ([at for at, source in enumerate(sources) if source == index] for index in (0, 1))
    shorter, longer = sorted(texts, key=len)
    room = limit - len(kept)
    share = min(len(shorter), room // 2)
    for positions, count in ((shorter, share), (longer, room - share)):
        kept += positions[len(positions) - count :] if side == "left" else positions[:count]
    return sorted(kept)


def _shared_ending(one: list[int], other: list[int]) -> list[int]:
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False))
    return [token for token, _ in shared][::-1]


def _check_limit(limit: int | None, num_markup_tokens: int) -> None:
    if limit is not None and limit <= num_markup_tokens:
        raise invalid(
            "truncate_prompt_tokens",
            f"truncate_prompt_tokens is {limit}, which leaves no room beside the {num_markup_tokens} tokens "
            "that the model adds to a text. Raise it.",
        )
