"""A `tekken.json` gives mistral-common's tokens and prompts."""

import base64
import json

import pytest
import tokenizers

from baton.download import models
from baton_config.settings import StartupError
from baton_gateway.model import load_model
from baton_gateway.parsers import mistral
from baton_gateway.settings import GatewaySettings

SPECIAL = [
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
    "[ARGS]", "[CALL_ID]",
]  # fmt: skip
WORDS = ["ll", "he", " h", "hell", "llo", "é", " hé", "unused"]


def tekken_file(version):
    tokens = [*(bytes([byte]) for byte in range(256)), *map(str.encode, WORDS)]
    return {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}|[^\p{L}\p{N}]",
            "default_vocab_size": 30 + len(tokens) - 1,
            "default_num_special_tokens": 30,
            "version": f"v{version}",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(SPECIAL)],
    }


def served(folder, tekken):
    (folder / "config.json").write_text("{}")
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return models.fetch_config(str(folder))


def test_the_ids_are_those_of_transformers_conversion_after_a_bos(tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    ours = tokenizers.Tokenizer.from_file(str(served(tmp_path, tekken_file(13)) / "tokenizer.json"))
    theirs = MistralConverter(str(tmp_path / "tekken.json")).converted()
    assert ours.get_vocab() == theirs.get_vocab()
    for text in ("hello hello hé héllo unused", "[INST]12 世界\n<SPECIAL_29>"):
        assert ours.encode(text).ids == [1, *theirs.encode(text).ids]


TOOL = {"type": "function", "function": {"name": "lamp", "parameters": {"type": "object"}}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "lamp", "arguments": {"room": "é"}}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "two "},
    {"role": "user", "content": "three"},
    {"role": "user", "content": "four"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "on"},
]
TOOLS = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "lamp", "description": "", '
    '"parameters": {"type": "object"}}}][/AVAILABLE_TOOLS]'
)
SYSTEM, FIRST = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", "[INST]one[/INST]two</s>"
SECOND = "[INST]three\n\nfour[/INST][TOOL_CALLS]"
RESULT = "</s>[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]on[/TOOL_RESULTS]"
PROMPTS = {  # as mistral-common 1.13 writes them
    7: SYSTEM + FIRST + TOOLS + SECOND + '[{"name": "lamp", "arguments": {"room": "é"}, "id": "abcdefghi"}]'
    + RESULT,
    11: SYSTEM + FIRST + TOOLS + SECOND + 'lamp[CALL_ID]abcdefghi[ARGS]{"room": "é"}' + RESULT,
    13: SYSTEM + TOOLS + FIRST + SECOND + 'lamp[ARGS]{"room": "é"}</s>[TOOL_RESULTS]on[/TOOL_RESULTS]',
}  # fmt: skip


@pytest.mark.parametrize("version", PROMPTS)
def test_each_version_has_its_prompt_and_a_parser_for_its_calls(tmp_path, version):
    model = load_model(served(tmp_path, tekken_file(version)), "m", GatewaySettings())
    assert model.template.render(MESSAGES, [TOOL], {}) == PROMPTS[version]
    assert model.tool_format is (mistral.FORMAT if version > 7 else mistral.LIST_FORMAT)
    assert model.eos_tokens == {2}


def test_the_folder_follows_the_models_files_and_prefers_its_own_template(tmp_path):
    (tmp_path / "old.safetensors").touch()
    served(tmp_path, tekken_file(13))
    (tmp_path / "old.safetensors").rename(tmp_path / "new.safetensors")
    (tmp_path / "chat_template.jinja").write_text("its own")
    folder = models.fetch_config(str(tmp_path))
    assert [path.name for path in folder.glob("*.safetensors")] == ["new.safetensors"]
    assert load_model(folder, "m", GatewaySettings()).template.source == "its own"


def test_a_damaged_file_is_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match=r"tekken\.json is not a Tekken tokenizer"):
        served(tmp_path, tekken_file(13) | {"vocab": [1]})
