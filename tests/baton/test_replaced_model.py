"""A worker that `baton serve` restarts never serves another model than the server began with."""

import os
import signal

import pytest

from benchmarks.testbed import checkpoints
from tests import gguf_files
from tests.baton.serving import Serving, is_gone


def safetensors(folder, seed):
    return checkpoints.write_tokenizer(checkpoints.write(folder, "llama", seed=seed))


def gguf(folder, seed):
    metadata, tensors = gguf_files.contents(folder)
    return gguf_files.save(
        folder / "model.gguf", metadata, {name: seed * each for name, each in tensors.items()}
    )


@pytest.mark.parametrize("write", [safetensors, gguf])
def test_the_server_stops_and_says_why(write, tmp_path):
    model = write(tmp_path, 1)
    with Serving(model, "--prefill-workers", 0) as serving:
        assert serving.wait_ready().complete()
        assert serving.http.get("/v1/models").json()["data"][0]["id"] == str(model)
        write(tmp_path, 2)
        os.kill(serving.ready_workers()["decode"], signal.SIGKILL)
        assert serving.process.wait(120) == 1
        assert "was changed" in serving.output().splitlines()[-1]
        assert serving.output().count("Ready on") == 1
        assert all(map(is_gone, serving.children))
