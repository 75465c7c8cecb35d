import pytest

from benchmarks.testbed.rig import SMALL_POOL, Rig


@pytest.fixture(scope="module")
def pair_of_workers(tiny_longrope):
    with Rig(
        tiny_longrope, prefill=[SMALL_POOL], decode=[SMALL_POOL], env={"BATON_LOG_LEVEL": "debug"}
    ) as rig:
        yield rig


@pytest.fixture
def pair(pair_of_workers):
    """One worker of each role."""
    with pair_of_workers.trial() as rig:
        yield rig
