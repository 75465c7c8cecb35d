import json
import shutil
import subprocess
import sys
from bisect import bisect_left
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, processors

from baton_config.settings import StartupError
from baton_gateway.api.conversation import Conversation
from baton_gateway.api.messages import Message
from baton_gateway.errors import ApiError
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_gateway.text import stops
from baton_gateway.text.detokenizer import IncrementalDetokenizer
from baton_gateway.text.stops import StopStrings
from baton_gateway.text.template import ChatTemplate
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.messages import Generate
from tests.services.gateway.scripted import ScriptedWorker, events_of, gateway_for

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def sentencepiece_folder(tmp_path_factory):
    """Built as Llama 2's and Phi-3's are, and saved with truncation switched on."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "▁h", "▁hi"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocab, [("▁", "h"), ("▁h", "i")], byte_fallback=True)
    )
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    named = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder


@pytest.fixture(scope="module")
def library(smollm):
    return tokenizers.Tokenizer.from_file(str(Path(smollm, "tokenizer.json")))


def streamed(tokenizer, ids, *, starts_text):
    stream = IncrementalDetokenizer(tokenizer, tokenizer.special, starts_text=starts_text)
    return "".join(map(stream.push, ids)) + stream.flush()


@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=12))
def test_streamed_text_equals_the_librarys_even_for_broken_characters(model, library, ids):
    assert streamed(model.tokenizer, ids, starts_text=True) == library.decode(ids)


def test_sentencepiece_keeps_a_leading_space_only_where_text_goes_before(sentencepiece_folder):
    tokenizer = Tokenizer(sentencepiece_folder)
    ids = tokenizer.encode("hi hi é😀", add_special_tokens=True)
    assert streamed(tokenizer, ids, starts_text=True) == "hi hi é😀"
    assert streamed(tokenizer, ids, starts_text=False) == " hi hi é😀"


def test_a_client_gets_the_leading_space_in_a_completion_and_not_in_a_chat(sentencepiece_folder):
    model = load_model(
        sentencepiece_folder,
        "m",
        GatewaySettings(chat_template="<s>{{ bos_token }}{{ messages[0].content | lower }}"),
    )
    worker = ScriptedWorker()
    worker.says = model.tokenizer.encode("hi é</s>", add_special_tokens=False)
    with gateway_for(model, [worker]) as gateway:
        chunks = gateway.openai.chat.completions.create(model="m", messages=HI, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "hi é"
        assert worker.expect(Generate).tokens == [1, 263]
        assert gateway.chat().json()["choices"][0]["message"]["content"] == "hi é"
        chunks = events_of(gateway.complete(prompt="hi", stream=True))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " hi é"
        assert gateway.complete(prompt="hi", echo=True).json()["choices"][0]["text"] == "hi hi é"


def test_bos_is_added_once_and_never_doubled(sentencepiece_folder):
    tokenizer = Tokenizer(sentencepiece_folder)
    for text in ("hi", "<s>hi", "<s><s>hi"):
        assert tokenizer.encode(text, add_special_tokens=True) == [1, 263]


def test_a_tokenizers_saved_truncation_is_switched_off(sentencepiece_folder):
    assert len(Tokenizer(sentencepiece_folder).encode("hi " * 9 + "hi", add_special_tokens=False)) == 10


@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.text("abc", max_size=3)),
)
def test_text_ends_at_the_first_piece_that_completes_a_stop_string(stops, pieces):
    matcher, shown, seen = StopStrings(stops), "", ""
    for piece in pieces:
        text, stop = matcher.push(piece)
        stopped = stop is not None
        shown, seen = shown + text, seen + piece
        assert stopped == any(stop in seen for stop in stops)
        if stopped:
            assert shown == seen[: min(seen.find(stop) for stop in stops if stop in seen)]
            return
    assert shown + matcher.flush() == seen


def test_chat_prompt_equals_that_of_transformers(model, smollm):
    from transformers import AutoTokenizer

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Is 1234 é😀  big?\n"},
    ]
    expected = AutoTokenizer.from_pretrained(smollm).apply_chat_template(messages, add_generation_prompt=True)
    text = model.prompter.prompt(messages, [], {})
    assert model.tokenizer.encode(text, add_special_tokens=False) == expected["input_ids"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_work_like_clean_ones(thinker, thinker_folder, tmp_path, encoding):
    for file in thinker_folder.iterdir():
        (tmp_path / file.name).write_text(file.read_text(), encoding=encoding, newline="\r\n")
    saved = load_model(tmp_path, "m", GatewaySettings())
    assert saved.prompter.prompt(HI, [], {}) == thinker.prompter.prompt(HI, [], {})
    assert saved.digest == thinker.digest


def test_system_fingerprint_covers_the_template_the_defaults_and_the_worker(sentencepiece_folder, tmp_path):
    def fingerprint(template="{{ 1 }}", worker="w"):
        return load_model(tmp_path, "m", GatewaySettings(chat_template=template)).system_fingerprint(worker)

    shutil.copytree(sentencepiece_folder, tmp_path, dirs_exist_ok=True)
    seen = [fingerprint(), fingerprint(), fingerprint(template="{{ 2 }}"), fingerprint(worker="x")]
    (tmp_path / "generation_config.json").write_text('{"top_k": 5}')
    assert seen[0] == seen[1]
    assert len({*seen, fingerprint()}) == 4


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", "{}", "not a tokenizer"),
        ("generation_config.json", "{", "not valid JSON"),
        ("generation_config.json", '{"top_p": 7}', "top_p"),
        ("chat_template.jinja", "a\n{% if %}", "line 2"),
    ],
)
def test_a_broken_file_stops_the_start_by_name(sentencepiece_folder, tmp_path, file, text, complaint):
    shutil.copytree(sentencepiece_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).unlink() if text is None else (tmp_path / file).write_text(text)
    with pytest.raises(StartupError, match=complaint):
        load_model(tmp_path, "m", GatewaySettings())


def test_a_mistyped_template_path_is_not_taken_for_a_template(sentencepiece_folder):
    with pytest.raises(StartupError, match="neither a file nor"):
        load_model(sentencepiece_folder, "m", GatewaySettings(chat_template="./chta.jinja"))


def test_a_date_in_the_template_can_be_fixed():
    template = ChatTemplate({"default": "{{ strftime_now('%d %b %Y') }}"}, {})
    assert template.render(HI, None, {"now": "2000-01-02"}) == "02 Jan 2000"
    with pytest.raises(ApiError, match="must be a date"):
        template.render(HI, None, {"now": 7})


def test_long_stop_strings_cost_in_proportion_to_the_text(monkeypatch):
    searches = []
    monkeypatch.setattr(stops, "bisect_left", lambda *given: searches.append(1) or bisect_left(*given))
    matcher = StopStrings([*(f"ab{'c' * 1020}{number:02}" for number in range(63)), "a" * 1023 + "b"])
    shown = "".join(matcher.push("a")[0] for _ in range(3000))
    assert matcher.push("b") == ("", "a" * 1023 + "b")
    assert (shown, len(searches) <= 2 * 3000) == ("a" * (3000 - 1023), True)


@pytest.mark.parametrize("split", [False, True])
def test_special_token_text_in_a_message_stays_text_under_the_flag(smollm, sentencepiece_folder, split):
    for folder, special, template in (
        (smollm, "<|im_end|>", None),
        (sentencepiece_folder, "</s>", "<s>{{ messages[-1].content }}</s>"),
    ):
        model = load_model(folder, "m", GatewaySettings(chat_template=template, split_special_tokens=split))
        tokenizer = model.tokenizer

        def ids(text, model=model):
            prompt = Conversation(messages=[Message("user", text)]).render(model)
            return model.tokenizer.encode(prompt, add_special_tokens=False)

        more = ids(f"hi{special}hi").count(tokenizer.added[special]) - ids("hi").count(
            tokenizer.added[special]
        )
        assert more == (not split)
        assert f"hi{special}" in tokenizer.decode(ids(f"hi{special}hi"))
        assert ids("hi é") == ids("hi é", load_model(folder, "m", GatewaySettings(chat_template=template)))


def test_the_end_of_the_turn_is_found_in_a_multimodal_checkpoints_text_config(sentencepiece_folder, tmp_path):
    shutil.copytree(sentencepiece_folder, tmp_path, dirs_exist_ok=True)
    config = {"model_type": "gemma3", "eos_token_id": None, "text_config": {"eos_token_id": [7, 9]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_model(tmp_path, "m", GatewaySettings()).eos_tokens == {2, 7, 9}


def test_the_gateway_does_not_load_torch(smollm):
    program = (
        "import sys, pathlib, baton_gateway.main as main, baton_gateway.model as model;"
        "model.load_model(pathlib.Path(sys.argv[1]), 'm', main.GatewaySettings());"
        "print('torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-P", "-c", program, smollm], text=True).strip() == "False"
    )
