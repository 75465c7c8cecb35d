from functools import cache
from pathlib import Path

import pytest

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from tests.services.gateway import templates, thinking
from tests.services.gateway.scripted import ScriptedWorker, gateway_for


@pytest.fixture(scope="session")
def model(smollm):
    return load_model(Path(smollm), "m", GatewaySettings())


@pytest.fixture(scope="session")
def thinker_folder(smollm, tmp_path_factory):
    return thinking.write(tmp_path_factory.mktemp("thinker"), smollm)


@pytest.fixture(scope="session")
def thinker(thinker_folder):
    return load_model(thinker_folder, "m", GatewaySettings())


@pytest.fixture(scope="session")
def bytes_folder(tmp_path_factory):
    return templates.write_tokenizer(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="session")
def speaking(bytes_folder):
    """A model with one of the small templates, or with the given source."""

    @cache
    def load(name, **flags):
        source = (templates.TEMPLATES | templates.FORGETFUL).get(name, name)
        return load_model(bytes_folder, "m", GatewaySettings(chat_template=source, **flags))

    return load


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
