import os

import pytest

from baton.download import models
from baton_engine.settings import EngineSettings
from benchmarks.testbed import checkpoints
from benchmarks.testbed.fleet import Fleet

pytest_plugins = ["tests.skips"]
collect_ignore = ["real", "clients", "llama_cpp", "compose", "agents"]  # each has a make target of its own

# Before anything imports triton. `make test-gpu` leaves this file out, and so runs on the card.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps the packed weights of test models out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATON_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def smollm():
    return models.fetch_weights("HuggingFaceTB/SmolLM2-135M-Instruct", EngineSettings())


@pytest.fixture(scope="session")
def tiny_llama(smollm, tmp_path_factory):
    """Random weights and SmolLM2's tokenizer."""
    return checkpoints.write(tmp_path_factory.mktemp("tiny-llama"), "llama", tokenizer=smollm)


@pytest.fixture(scope="session")
def tiny_longrope(smollm, tmp_path_factory):
    """Likewise, as a Phi-3 whose boundary is `checkpoints.BOUNDARY`."""
    rope = checkpoints.longrope(8, checkpoints.BOUNDARY)
    return checkpoints.write(tmp_path_factory.mktemp("tiny-longrope"), "phi3", tokenizer=smollm, **rope)


@pytest.fixture(scope="module")
def gguf_source(tmp_path_factory):
    """The folder in which `gguf_data` writes its checkpoint."""
    return tmp_path_factory.mktemp("source")


@pytest.fixture(scope="module")
def gguf_data(gguf_source):
    """The metadata and tensors of a small Llama, as a GGUF file has them."""
    from tests import gguf_files  # imported late, since it takes the gguf package and torch

    return gguf_files.contents(gguf_source)


@pytest.fixture(scope="session")
def server(smollm):
    """Shared by many tests, which must leave it as they found it."""
    with Fleet(smollm) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def tiny_server(tiny_llama):
    """Likewise."""
    with Fleet(tiny_llama) as fleet:
        yield fleet
