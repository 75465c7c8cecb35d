"""A worker checks its model's kernels against the reference, and names its arithmetic by their results."""

from dataclasses import replace

import pytest

from baton_config.settings import StartupError
from baton_kernels.triton.device import Device
from benchmarks.testbed import checkpoints
from tests.engine import driving
from tests.engine.families import CASES
from tests.kernels.triton.card import swept

FOUND = Device.find()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A model with attention, a convolution, a scan and experts."""
    family, fields = CASES["qwen3.5 with experts"]
    return checkpoints.write(tmp_path_factory.mktemp(family), family, **fields)


def load(monkeypatch, folder, name=FOUND.name, spoil=lambda kernel, named: None, **settings):
    """Pretend to run on a card of this name. `spoil` gets each kernel's arguments after it has run."""

    class Card(Device):
        runs_self_test = True

        def run(self, kernel, grid, *arguments, **named):
            super().run(kernel, grid, *arguments, **named)
            spoil(kernel.fn.__name__, dict(zip(kernel.arg_names, arguments, strict=False)))

    monkeypatch.setattr(Device, "find", lambda: Card(**vars(replace(FOUND, name=name))))
    return driving.load(folder, backend="triton", dtype="float32", max_num_batched_tokens=16, **settings)


@pytest.mark.parametrize(
    ("kernel", "argument", "op"),
    swept(
        [
            ("_scan", "out", "Scan"),
            ("_save_inputs", "data", "Conv"),  # only the step that goes on from the saved state shows it
            ("_conv", "out", "Conv"),
            ("_write", "data", "Attention"),
            ("_matmul", "out", "Linear"),
            ("_route", "routes", "Route"),
            ("_combine", "out", "Experts"),
        ],
        [("_scan", "out", "Scan")],
    ),
)
def test_a_kernel_that_is_compiled_wrongly_stops_the_start(hybrid, monkeypatch, kernel, argument, op):
    def spoil(name, arguments):
        if name == kernel:
            arguments[argument].zero_()

    with pytest.raises(StartupError, match=f"kernel for {op} differs.*--backend cpu"):
        load(monkeypatch, hybrid, spoil=spoil, kv_cache_memory=2**22)


def test_cards_share_a_fingerprint_exactly_when_they_compute_the_same_bits(tmp_path, monkeypatch, caplog):
    def round_otherwise(name, arguments):
        if name == "_normalize":
            arguments["out"].mul_(1 + 2**-20)

    folder = checkpoints.write(tmp_path, "llama")
    h100 = load(monkeypatch, folder, "H100").fingerprint
    assert load(monkeypatch, folder, "H200", kv_cache_memory=2**22).fingerprint == h100
    assert load(monkeypatch, folder, "H100", round_otherwise).fingerprint != h100
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
