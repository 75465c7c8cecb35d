"""Models above 1 GB, on their real weights. `make test-models` runs these, and `make test` does not."""

import pytest

from baton.download import models
from baton_engine.loading import loader
from baton_engine.settings import EngineSettings
from benchmarks.testbed.fleet import Fleet

MODELS = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "smollm3": "HuggingFaceTB/SmolLM3-3B"}


@pytest.fixture(scope="session", params=MODELS)
def name(request):
    """pytest runs all of one model's tests before the next one's, so one model is in memory at a time."""
    return request.param


@pytest.fixture(scope="session")
def folder(name):
    return models.fetch_weights(MODELS[name], EngineSettings())


@pytest.fixture(scope="session")
def real_server(folder, cache_folder):
    """Shared by a model's tests."""
    loader.load(folder, EngineSettings(cache_dir=cache_folder))  # packing takes longer than a fleet waits
    with Fleet(folder) as fleet:
        yield fleet
