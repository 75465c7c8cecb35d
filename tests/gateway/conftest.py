import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from tests.gateway.scripted import ScriptedWorker, gateway_for

# The publishers' own templates keep their licences, so they lie beside the repository and not in it.
TEMPLATES = Path(__file__).parents[3] / "shared" / "models" / "templates"

THINKING_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }} goes in <tool_call>\n{% endfor %}"
    "{% for message in messages %}{{ message | tojson }}\n{% endfor %}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


@pytest.fixture(scope="session")
def real_template():
    def read(name):
        if not (path := TEMPLATES / f"{name}.jinja").exists():
            pytest.skip(f"{path} is not there")
        return path.read_text()

    return read


@pytest.fixture(scope="session")
def model(smollm):
    return load_model(Path(smollm), "m", GatewaySettings())


@pytest.fixture(scope="session")
def thinker_folder(smollm, tmp_path_factory):
    """Like Qwen3: tags are added tokens, and there are two EOS ids and sampling defaults."""
    folder = tmp_path_factory.mktemp("thinker")
    shutil.copy(Path(smollm, "tokenizer_config.json"), folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(smollm, "tokenizer.json")))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    defaults = {"eos_token_id": [2, 0], "temperature": 0.6, "top_k": 20, "top_p": 0.95, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


@pytest.fixture(scope="session")
def thinker(thinker_folder):
    return load_model(thinker_folder, "m", GatewaySettings())


def _parrot(model):
    worker = ScriptedWorker()

    def will_say(text):
        worker.forget()
        worker.says = model.tokenizer.encode(text + "<|im_end|>", add_special_tokens=False)
        return worker.says

    with gateway_for(model, [worker]) as gateway:
        gateway.worker, gateway.will_say = worker, will_say
        will_say("Hello")
        yield gateway


@pytest.fixture(scope="module")
def parrot(model):
    """A gateway whose decode worker answers with the text given to `will_say`."""
    yield from _parrot(model)


@pytest.fixture(scope="module")
def thinking_parrot(thinker):
    yield from _parrot(thinker)
