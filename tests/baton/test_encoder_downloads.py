"""Downloading an embedder, against a hub of the test's own."""

import json

import pytest
import torch
from safetensors.torch import save

from baton.cli import parse
from baton.download.encoders import fetch_if_pooling
from baton.serve import encoders, services
from baton_config.settings import StartupError
from baton_engine.pooling.task import TaskOptions
from tests.baton.mock_hub import Hub
from tests.engine.pooling import seeded


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    seeded.write(folder, "qwen3")
    seeded.write_tokenizer(folder)
    dense = {"out_features": 8, "bias": False}
    seeded.write_modules(folder, ("Pooling", {}), ("Dense", dense), ("Normalize", None))
    (folder / "2_Dense" / "model.safetensors").write_bytes(save({"linear.weight": torch.ones(8, 64)}))
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def as_pooling_model(monkeypatch):
    monkeypatch.setattr(
        services, "download", lambda model, engine, *_: [fetch_if_pooling(model, engine, TaskOptions())]
    )


def test_an_adapter_beside_an_embedder_is_refused_by_name(tmp_path):
    seeded.write(tmp_path, "bert")
    seeded.write_tokenizer(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(StartupError, match="has an adapter"):
        encoders.find(parse(["serve", str(tmp_path)])[0])


def test_every_modules_files_are_fetched_and_then_the_hub_is_left_alone(files, tmp_path):
    hub = Hub(files | {"onnx/config.json": b"{}", "onnx/model.safetensors": b"", "pytorch_model.bin": b""})
    folder = hub.download(tmp_path)
    assert {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} == files.keys()
    hub.asked.clear()
    assert hub.download(tmp_path) == folder
    assert hub.asked == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"2_Dense/model.safetensors": None}, "has no 2_Dense/model.safetensors"),
        ({"2_Dense/config.json": json.dumps({"out_features": 9}).encode()}, "has the shape (8, 64)"),
        ({"tokenizer.json": None}, "has no tokenizer.json"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_come(files, changes, message, tmp_path):
    hub = Hub({name: data for name, data in (files | changes).items() if data is not None})
    assert message in hub.download(tmp_path)
    assert "model.safetensors" not in hub.downloaded


def test_a_model_that_generates_is_left_to_the_usual_download(files, tmp_path):
    hub = Hub({name: data for name, data in files.items() if name != "modules.json"})
    assert hub.download(tmp_path) is None
    assert "model.safetensors" not in hub.downloaded
