import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, processors

from baton_gateway.errors import ApiError
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_gateway.text.stops import StopStrings
from baton_gateway.text.stream import TextStream
from baton_gateway.text.template import ChatTemplate
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.messages import Generate
from baton_wire.settings import StartupError
from tests.gateway.scripted import ScriptedWorker, events_of, gateway_for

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
    stream = TextStream(tokenizer, tokenizer.special, starts_text=starts_text)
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
    model = load_model(sentencepiece_folder, "m", GatewaySettings(chat_template="<s>{{ bos_token }}hi"))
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
        text, stopped = matcher.push(piece)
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
    text = model.template.render(messages, None, {})
    assert model.tokenizer.encode(text, add_special_tokens=False) == expected["input_ids"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_work_like_clean_ones(thinker, thinker_folder, tmp_path, encoding):
    for file in thinker_folder.iterdir():
        (tmp_path / file.name).write_text(file.read_text(), encoding=encoding, newline="\r\n")
    saved = load_model(tmp_path, "m", GatewaySettings())
    assert saved.template.render(HI, None, {}) == thinker.template.render(HI, None, {})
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


def test_a_message_that_the_template_would_skip_is_refused():
    source = "{% for message in messages if message.role != 'tool' %}{{ message.content }}{% endfor %}"
    template = ChatTemplate({"default": source}, {})
    assert template.render([*HI, {"role": "system", "content": "!"}], None, {}) == "Hi!"
    with pytest.raises(ApiError, match="leave out a tool message"):
        template.render([*HI, {"role": "tool", "content": "7"}], None, {})


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('Roles must alternate') }}"])
def test_a_template_that_takes_one_system_message_gets_the_opening_ones_joined(otherwise):
    source = (
        "{% for message in messages %}{% if loop.first or message.role != 'system' %}[{{ message.content }}]"
        "{% else %}" + otherwise + "{% endif %}{% endfor %}"
    )
    template = ChatTemplate({"default": source}, {})
    first, second = ({"role": "system", "content": text} for text in "ab")
    assert template.render([first, second, *HI], None, {}) == "[a\n\nb][Hi]"
    with pytest.raises(ApiError):
        template.render([first, *HI, second], None, {})


def test_the_date_in_llamas_template_is_announced_and_can_be_fixed(real_template, caplog):
    template = ChatTemplate({"default": real_template("Llama-3.2-1B-Instruct")}, {"bos_token": "<s>"})
    assert "prints the date" in caplog.text
    assert "Today Date: 1 Jan 2000" in template.render(HI, None, {"date_string": "1 Jan 2000"})


def test_the_gateway_does_not_load_torch(smollm):
    program = (
        "import sys, pathlib, baton_gateway.main as main;"
        "main.load_model(pathlib.Path(sys.argv[1]), 'm', main.GatewaySettings());"
        "print('torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-P", "-c", program, smollm], text=True).strip() == "False"
    )
