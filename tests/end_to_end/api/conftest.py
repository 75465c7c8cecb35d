from functools import partial

import pytest

from benchmarks.testbed import checkpoints
from benchmarks.testbed.fleet import Fleet
from tests.end_to_end.api.asking import CRAMPED_CONTEXT, THINKER_VOCABULARY
from tests.services.gateway import thinking


def pytest_configure(config):
    # The `openai` package warns of every call to /v1/completions.
    config.addinivalue_line(
        "filterwarnings", "ignore:deprecated:DeprecationWarning:tests.end_to_end.api.asking"
    )


@pytest.fixture(scope="session")
def cramped_server(tmp_path_factory, smollm):
    """Random weights that think and call tools as Qwen3 does, in a pool that holds one context.

    Its files are saved as on Windows, and each of its processes has another PYTHONHASHSEED.
    """
    folder = tmp_path_factory.mktemp("cramped")
    checkpoints.write(folder, "llama", vocab_size=THINKER_VOCABULARY, tie_word_embeddings=True)
    thinking.write(folder, smollm)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    flags = ["--kv-cache-memory", CRAMPED_CONTEXT * 256]  # the bytes of one token
    fleet = Fleet(folder, decode=[flags], gateway=["--api-key", "sesame"])
    for seed, service in enumerate((fleet.gateway, *fleet.workers), 1):
        service.start = partial(service.start, env={"PYTHONHASHSEED": str(seed)})
    with fleet:
        yield fleet
