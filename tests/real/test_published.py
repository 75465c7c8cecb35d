"""Widely used checkpoints pass the checks that come before a download. published.toml has their sources."""

import json
import math
import re
import tomllib
from pathlib import Path

import pytest
import transformers  # noqa: F401 (once it is imported, no child process has to read each config)

from baton_engine.checkpoint.open_file import blank_source
from baton_engine.loading import devices, preflight
from baton_engine.loading.model_spec import check_tensors
from baton_engine.settings import EngineSettings
from baton_kernels.weights import Stored
from tests.paths import ROOT

PUBLISHED = tomllib.loads(Path(__file__).with_name("published.toml").read_text())
BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}


def names(pattern):
    if not isinstance(pattern, str) or not (braces := re.search(r"\{([\d.,]+)\}", pattern)):
        return [pattern]
    spans = ([int(end) for end in span.split("..")] for span in braces[1].split(","))
    tails = names(pattern[braces.end() :])
    return [
        f"{pattern[: braces.start()]}{number}{tail}"
        for span in spans
        for number in range(span[0], span[-1] + 1)
        for tail in tails
    ]


def expanded(value):
    match value:
        case {"repeat": period, "times": times}:
            return period * times
        case {"null": keys, **others}:
            return dict.fromkeys(keys) | expanded(others)
        case dict():
            return {name: expanded(each) for pattern, each in value.items() for name in names(pattern)}
        case list():
            return [name for pattern in value for name in names(pattern)]
    return value


def stored(name, description):
    dtype, *sizes = re.split("[ x]", description)
    return Stored(dtype, tuple(map(int, sizes)), blank_source(name))


@pytest.mark.parametrize("model", PUBLISHED)
def test_its_config_and_its_list_of_tensors_pass(model, tmp_path, monkeypatch):
    facts = expanded(PUBLISHED[model])
    tensors = {name: stored(name, description) for name, description in facts["tensors"].items()}
    if "total_size" in facts:
        assert (
            sum(math.prod(each.shape) * BYTES[each.dtype] for each in tensors.values()) == facts["total_size"]
        )
    (tmp_path / "config.json").write_text(json.dumps(facts["config"]))
    monkeypatch.setattr(devices, "host_bytes", lambda: 2**41)
    settings = EngineSettings(cache_dir=tmp_path)
    assert preflight.check(tmp_path, settings, []) == "cpu"
    check_tensors(tmp_path, settings, tensors, model)


def test_the_docs_name_each_of_them():
    docs = (ROOT / "docs/models.md").read_text()
    assert [model for model in PUBLISHED if model.partition("/")[2] not in docs] == []
