import pytest

from benchmarks.testbed.fleet import Fleet
from tests.end_to_end.versions import training


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return training.write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def fleet(base):
    """It may be on any version, so a test loads what it needs."""
    gateway = ["--api-key", "operator", "tenant", *training.UPDATES, "--return-sampling-mask"]
    gateway += ["--logprobs-mode", "processed_logprobs"]
    with Fleet(base, prefill=[training.WORKER], decode=[training.WORKER], gateway=gateway) as running:
        yield running
