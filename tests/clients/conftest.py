"""Other projects' clients, against a real server. `make test-clients` installs them and runs these."""

import os

import pytest

from baton.download import models
from baton.serve.command import DEFAULT_MODEL
from baton_engine.settings import EngineSettings
from benchmarks.testbed.fleet import Fleet

# Before they are imported: none of them may call home.
os.environ.update(
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="true",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="true",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)


@pytest.fixture(scope="session")
def default_server():
    with Fleet(
        models.fetch_weights(DEFAULT_MODEL, EngineSettings()), gateway=["--api-key", "sesame"]
    ) as fleet:
        yield fleet
