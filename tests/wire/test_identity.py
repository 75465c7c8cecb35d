import json
import shutil

import pytest
import tokenizers

from baton_config.settings import StartupError
from baton_config.vocabulary import Vocabulary
from baton_wire.identity import Identity

TURN = {"content": "<|turn|>", "special": True}


@pytest.fixture
def folder(smollm, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm / name, tmp_path / name)
    return tmp_path


def edit(path, change, **saving):
    path.write_text(json.dumps(change(json.loads(path.read_text())), indent=3), **saving)


def test_files_written_another_way_are_the_same_model(folder, smollm):
    for name in ("config.json", "tokenizer.json"):
        edit(folder / name, lambda whole: dict(reversed(whole.items())), encoding="utf-8-sig", newline="\r\n")
    assert Identity.read(folder) == Identity.read(smollm)


def test_another_size_with_the_same_tokenizer_is_another_model(folder, smollm):
    edit(folder / "config.json", lambda config: {"text_config": config | {"num_hidden_layers": 32}})
    worker, gateway = Identity.read(folder), Identity.read(smollm)
    assert worker.tokenizer_difference(gateway) is None
    assert "num_hidden_layers is 32, and the gateway's is 30" in worker.shape_difference(gateway)


@pytest.mark.parametrize(
    "declared",
    [
        {"added_tokens_decoder": {"49153": {"content": "<b>"}, "49152": TURN}},
        {"additional_special_tokens": ["<|turn|>"]},
        {"extra_special_tokens": {"turn_token": "<|turn|>"}},
        {"pad_token": TURN | {"__type": "AddedToken"}},
    ],
)
def test_a_token_declared_only_in_the_tokenizers_config_gets_the_id_that_transformers_gives(
    folder, smollm, declared
):
    from transformers import AutoTokenizer

    edit(folder / "tokenizer_config.json", lambda config: config | declared)
    ids = tokenizers.Tokenizer.from_str(Vocabulary(folder).to_json()).encode("a<|turn|>b").ids
    assert ids == [81, 49_152, 82] == AutoTokenizer.from_pretrained(folder).encode("a<|turn|>b")
    assert Identity.read(folder).tokenizer_difference(Identity.read(smollm))


def test_added_tokens_of_the_wrong_shape_stop_the_start_by_name(folder):
    edit(folder / "tokenizer_config.json", lambda config: config | {"added_tokens_decoder": {"x": 1}})
    with pytest.raises(StartupError, match="added tokens"):
        Vocabulary(folder)
