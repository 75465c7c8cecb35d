"""Decode's side of a grammar, on tokenizers that differ from SmolLM2's."""

import shutil

import pytest
import tokenizers
from llguidance import LLMatcher

from baton_decode.grammar import GrammarCompiler, GrammarError
from baton_wire.messages import Sampling

PADDED_VOCABULARY = 320
STOP = 256


def matching(pattern):
    return Sampling(
        stop_tokens=(STOP,),
        grammar=LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\nstart: /{pattern}/'),
    )


def allowed(grammar):
    mask = int.from_bytes(grammar.allowed(), "little")
    return {token for token in range(PADDED_VOCABULARY) if mask >> token & 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_token_zero_is_ordinary_text_when_the_eos_has_an_unusual_name(tmp_path, encoding):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: at for at, piece in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["[e~["])  # MiniMax-M2's
    assert (backend.token_to_id("!"), backend.token_to_id("[e~[")) == (0, STOP)
    (tmp_path / "tokenizer.json").write_text(backend.to_str(pretty=True), encoding=encoding, newline="\r\n")

    compiler = GrammarCompiler(tmp_path, PADDED_VOCABULARY)
    for _ in range(2):  # the second is a copy of a kept matcher
        grammar = compiler.compile(matching("!+")).result()
        assert allowed(grammar) == {0}
        grammar.consume(0)
        assert allowed(grammar) == {0, STOP}


def test_without_a_tokenizer_only_requests_with_a_grammar_fail(tmp_path):
    compiler = GrammarCompiler(tmp_path, PADDED_VOCABULARY)
    with pytest.raises(GrammarError, match="needs the model's tokenizer"):
        compiler.compile(matching("a")).result()


def test_a_grammar_can_name_a_token_that_only_the_tokenizers_config_declares(smollm, tmp_path):
    shutil.copyfile(smollm / "tokenizer.json", tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<|turn|>"]}')
    sampling = Sampling(grammar=LLMatcher.grammar_from_lark("start: <|turn|>"))
    grammar = GrammarCompiler(tmp_path, 49_216).compile(sampling).result()
    assert int.from_bytes(grammar.allowed(), "little") == 1 << 49_152


def test_a_grammar_works_with_a_unigram_tokenizer_that_has_no_byte_tokens(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([("<unk>", 0), ("▁a", -1), ("b", -1)], 0))
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert allowed(GrammarCompiler(tmp_path, PADDED_VOCABULARY).compile(matching(" a|c")).result()) == {1}
