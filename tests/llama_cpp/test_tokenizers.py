"""A GGUF file's tokenizer gives llama.cpp's ids."""

import json
import shutil

import pytest

from baton.download import models
from baton_engine.checkpoint.gguf import tokenizer
from baton_gateway.text.tokenizer import Tokenizer
from tests import gguf_files
from tests.llama_cpp import programs
from tests.paths import ROOT

TEXTS = [
    (ROOT / "LICENSE").read_text() + (ROOT / "README.md").read_text(),
    (ROOT / "engine/baton_engine/models/rope.py").read_text()
    + (ROOT / "kernels/csrc/attention.h").read_text(),
    "Привет, мир! ПриветМир. 你好，世界。これはテストです。안녕하세요. "  # noqa: RUF001
    "مرحبا بالعالم. नमस्ते दुनिया। Γειά σου κόσμε. "  # noqa: RUF001
    "Größe, ÉcoleÉté, tiếng Việt, ภาษาไทย 🦙👩‍👩‍👧 ½ ٣٤٥ 1234567.89\tI'M don't  x\r\n\r\n \n"
    + " " * 41
    + "end ",
]
IN_THE_SOURCE = [
    "llama-spm",
    "llama-bpe",
    "phi-3",
    "qwen2",
    "qwen35",
    "gemma-4",
    "gpt-2",
    "refact",
    "starcoder",
    "deepseek-llm",
    "deepseek-coder",
]
ON_THE_HUB = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]


def assert_same_ids(file, folder):
    metadata = gguf_files.metadata(file)
    for name, content in tokenizer.files(metadata).items():
        (folder / name).write_text(json.dumps(content))
    ours = Tokenizer(folder)
    for text in (*TEXTS, " a\n b ".join(list(ours.added)[3:][:8] + list(ours.added)[-8:])):
        assert ours.encode(text, add_special_tokens=True) == programs.tokenize(file, text)
    for text in TEXTS:
        assert ours.decode(ours.encode(text, add_special_tokens=False)) == text


@pytest.mark.parametrize("name", IN_THE_SOURCE)
def test_the_vocabularies_that_llama_cpp_tests_itself_on(name, tmp_path):
    assert_same_ids(programs.source() / "models" / f"ggml-vocab-{name}.gguf", tmp_path)


@pytest.mark.parametrize("model", ON_THE_HUB)
def test_a_published_vocabulary(model, tmp_path):
    # Given an index, the converter opens the weights even for a vocabulary.
    without_weights = shutil.ignore_patterns("*.safetensors*")
    folder = shutil.copytree(models.fetch_config(model), tmp_path / "model", ignore=without_weights)
    programs.convert((folder, tmp_path / "vocabulary.gguf", "--vocab-only"))
    assert_same_ids(tmp_path / "vocabulary.gguf", tmp_path)


@pytest.mark.parametrize(
    "splitter",
    [
        "glm4",
        "tekken",
        "gpt-4o",
        "minimax-m2",
        "dbrx",
        "olmo",
        "deepseek-v3",
        "lfm2",
        "default",
        None,
        "minerva-7b",
        "granite-docling",
    ],
)
def test_another_way_to_cut_words_on_qwens_vocabulary(splitter, tmp_path):
    metadata = gguf_files.metadata(programs.source() / "models" / "ggml-vocab-qwen2.gguf")
    gguf_files.save(tmp_path / "vocabulary.gguf", metadata | {"tokenizer.ggml.pre": splitter}, {})
    assert_same_ids(tmp_path / "vocabulary.gguf", tmp_path)
