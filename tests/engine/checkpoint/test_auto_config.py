import sys

import pytest

from baton_config.settings import StartupError
from baton_engine.checkpoint import auto_config


def test_a_child_that_does_not_read_the_config_in_time_is_given_up(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    monkeypatch.setattr(auto_config, "_CHILD_SECONDS", 0)
    with pytest.raises(StartupError, match="did not read the model's config in 0 s"):
        auto_config.complete({"model_type": "llama"}, tmp_path)
