"""llama.cpp's own converter, from the source folder in LLAMA_CPP, and its programs, from PATH."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# One process for all the conversions, since its imports take longer than they do. The converter knows only
# published tokenizers, so it is told how to read the tests' small one.
_CONVERT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf as converter
from conversion import base

find = converter.get_model_class

def with_the_small_tokenizer(*arguments, **keywords):
    model = find(*arguments, **keywords)
    model.set_vocab = base.TextModel._set_vocab_gpt2
    model.get_vocab_base_pre = lambda *_: "gpt-2"
    return model

for words in json.loads(sys.argv[2]):
    if "--vocab-only" not in words:
        converter.get_model_class = with_the_small_tokenizer
    sys.argv = ["convert", *words]
    converter.main()
"""


def source():
    folder = Path(os.environ.get("LLAMA_CPP", ""))
    if not (folder / "convert_hf_to_gguf.py").is_file():
        pytest.fail("Set LLAMA_CPP to a copy of llama.cpp's source.", pytrace=False)
    return folder


def run(*words, text=None):
    done = subprocess.run(list(map(str, words)), input=text, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def convert(*jobs):
    """Each job is a model's folder, the file to write, and perhaps flags."""

    def words(folder, file, *flags):
        lacks_mtp_head = folder.name.startswith(("qwen3_5", "qwen3_next", "glm4_moe_lite"))  # when seeded
        return [
            str(folder),
            "--outfile",
            str(file),
            *flags,
            *["--no-mtp"] * (lacks_mtp_head and "--mmproj" not in flags),
        ]

    run(sys.executable, "-c", _CONVERT, source(), json.dumps([words(*job) for job in jobs]))


def quantize(file, kind, *flags):
    result = file.with_name(f"{file.stem}-{kind}.gguf")
    run("llama-quantize", "--allow-requantize", *flags, file, result, kind, 1)
    return result


def tokenize(file, text):
    return json.loads(
        run("llama-tokenize", "-m", file, "--stdin", "--ids", "--no-escape", text=text.encode())
    )
