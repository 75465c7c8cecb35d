"""llama.cpp's rounding, applied to transformers' model, as a baseline for Baton's own quantization error."""

from unittest import mock

import gguf
import torch


def rounded(values, kind):
    """Round-trip a tensor through one of llama.cpp's types, such as Q4_0."""
    stored = gguf.GGMLQuantizationType[kind]
    return torch.tensor(gguf.dequantize(gguf.quantize(values.detach().numpy(), stored), stored))


def q8_0_activations(exempt=()):
    """Round the input of every matmul to Q8_0, as llama.cpp does, unless its weight is in `exempt`."""
    linear = torch.nn.functional.linear

    def rounding(x, weight, bias=None):
        is_exempt = any(weight.data_ptr() == other.data_ptr() for other in exempt)
        return linear(x if is_exempt else rounded(x, "Q8_0"), weight, bias)

    return mock.patch("torch.nn.functional.linear", rounding)


def assert_no_worse(ours, theirs, *, mean, worst):
    """Compare two errors for each row, allowing these ratios for their means and for their worst rows."""
    print(f"mean {ours.mean():.4f} against {theirs.mean():.4f}", end=", ")
    print(f"worst row {ours.max():.4f} against {theirs.max():.4f}")
    assert ours.mean() <= mean * theirs.mean()
    assert ours.max() <= worst * theirs.max()
