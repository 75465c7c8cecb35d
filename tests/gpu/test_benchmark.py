import re

from baton_engine.config import Config
from tests import checkpoints
from tests.gpu.card import HALF


def test_the_benchmark_gives_a_share_for_every_measure():
    from baton_kernels.triton.device import Device
    from benchmarks.gpu import Bench

    config = Config(checkpoints.SMALL | {"model_type": "llama", "num_hidden_layers": 1, "rms_norm_eps": 1e-5})
    lines = list(Bench(Device.find(), config, HALF, tokens=32, repeats=1).lines())
    assert [line.split()[0] for line in lines] == ["Decode", *["Matmul"] * 3, "Attention"]
    assert all(re.search(r"\d% of", line) for line in lines)
