import pytest

from benchmarks.testbed.fleet import Fleet
from tests.baton.mock_hub import Hub
from tests.end_to_end.versions import training


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return training.write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def hub():
    hub = Hub({})
    with hub.serving() as hub.url:
        yield hub


@pytest.fixture(scope="module")
def fleet(base, hub, tmp_path_factory):
    """It may be on any version, so a test loads what it needs."""
    gateway = ["--api-key", "operator", "tenant", *training.UPDATES, "--return-sampling-mask"]
    gateway += ["--logprobs-mode", "processed_logprobs"]
    home = tmp_path_factory.mktemp("hub")
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": ""}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    workers = [training.WORKER]
    with Fleet(base, prefill=workers, decode=workers, gateway=gateway, env=env) as running:
        yield running
