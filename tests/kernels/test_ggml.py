"""GGUF's quantized types decode as the gguf package decodes them, through every view."""

import gguf
import numpy as np
import pytest
import torch

from baton_kernels import ggml
from baton_kernels.weights import Source, Stored, join, quantized


def random_matrix(name, rows, inputs, seed=0):
    """Any bytes are valid, but for scales that are not finite. Returns it, and the package's values."""
    _, weights, record = ggml.TYPES[name]
    random = np.random.default_rng(seed)
    data = random.integers(256, size=(rows, inputs // weights * record.itemsize), dtype=np.uint8)
    records = data.view(record)
    for field in {"d", "m"} & set(record.names):
        records[field] = random.normal(0, 0.01, records.shape)
    if name == "IQ1_M":  # this bit is the highest of d's exponent
        records["words"][..., 3] &= 0xBFFF
    if name == "MXFP4":
        records["exponent"] %= 250
    content = data.tobytes()
    stored = Stored("U8", data.shape, Source(lambda at, size: content[at : at + size], lambda: f"{seed}"))
    return quantized(ggml.Ggml(name, stored)), gguf.dequantize(data, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", ggml.TYPES)
def test_a_type_decodes_as_its_library_does(name):
    inputs = 768 if ggml.TYPES[name][1] == 256 else 576
    weight, expected = random_matrix(name, 9, inputs)
    assert np.array_equal(weight.read(), expected)

    groups, grouping = weight.groups(2, 7), weight.encoding
    assert groups.codes.dtype == np.uint8
    assert groups.codes.max() == len(grouping.levels) - 1
    assert groups.block_scales.shape == (5, 3)
    for numbers, kind in (
        (groups.scales, grouping.scales),
        (groups.offsets, grouping.offsets),
        (groups.block_scales, grouping.blocks),
    ):
        if kind == "none":
            assert numbers is None
        elif kind == "uint4":
            assert set(numbers.flat) <= set(range(16))
        else:
            assert np.array_equal(torch.tensor(numbers).to(getattr(torch, kind)).float(), numbers)


@pytest.mark.parametrize("seed", range(20))
def test_groups_pass_through_any_slices_and_joins(seed):
    random = np.random.default_rng(seed)

    def some_rows(weight, values):
        rows = slice(random.integers(len(values) // 2 + 1), None, random.integers(1, 4))
        return weight[rows], values[rows]

    parts = [some_rows(*random_matrix("Q4_K", random.integers(2, 12), 256, part)) for part in range(5)]
    weights, values = zip(*parts, strict=True)
    weight, expected = some_rows(join(*weights), np.concatenate(values))
    stop = random.integers(len(weight)) + 1
    assert np.array_equal(weight.groups(0, stop).values(weight.encoding), expected[:stop])
    assert np.array_equal(weight.read(), expected)
