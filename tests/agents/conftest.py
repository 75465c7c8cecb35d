"""Coding agents against `baton serve` on its defaults. `make test-agents` installs Codex and runs these."""

import ctypes
import socket
import subprocess

import pytest

from tests.agents import recipes, scripted_model
from tests.baton.serving import Serving

_CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="session")
def checkpoint(smollm, tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted"), smollm)


@pytest.fixture(scope="session")
def only_loopback(checkpoint):
    """Once the tokenizer is downloaded, move this thread and all that it starts to a network of their own."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0, "this needs root, or `make test-agents`"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    assert [name for _, name in socket.if_nameindex()] == ["lo"]


@pytest.fixture(scope="session")
def baton(only_loopback, checkpoint):
    """The recipes' server, with the scripted checkpoint for their model."""
    _, _, _, *flags = recipes.SERVE
    with Serving(checkpoint, *flags, port=8000) as serving:
        yield serving.wait_ready()
