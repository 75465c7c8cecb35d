"""Models of one or two ops on seeded weights. Their inputs are the rows of an embedding table."""

import itertools
import os
import uuid
from pathlib import Path

import numpy as np
import pytest

from baton_kernels import backend
from baton_kernels.cache import CacheShape
from baton_kernels.ops import Norm, Weight
from baton_kernels.step import Chunk

EIGHT_BIT = ("int8", "fp8_e4m3", "fp8_e5m2")
CACHES = [(dtype, kv) for dtype in ("float32", "bfloat16") for kv in (dtype, *EIGHT_BIT)]
every_cache = pytest.mark.parametrize(("dtype", "kv"), CACHES)
every_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def given(values):
    values = np.asarray(values, np.float32)
    return Weight(uuid.uuid4().hex, values.shape, lambda start, stop: values[start:stop])


def random(*shape, scale=None, seed=0):
    scale = scale or (shape[-1] ** -0.5 if len(shape) == 2 else 1)
    return given(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale)


def norm(width, seed=0):
    return Norm(given(1 + random(width, scale=0.2, seed=seed).read()), 1e-5)


def runner(model, isa, dtype="float32", *, cache=None, pairs=1, threads=2, blocks=128, **rest):
    """`isa` may also be another back end. There are two rotations, which turn `pairs` pairs."""
    frequencies = np.float32(100.0) ** -np.linspace(0, 1, pairs, dtype=np.float32)
    blueprint = backend.Blueprint(
        model=model,
        weights_digest="",
        dtype=dtype,
        cache=cache or CacheShape(dtype, 16, 1, 1, 16),
        blocks=blocks,
        rotations=tuple(backend.Rotation(tuple((frequencies / n).tolist()), n**0.25) for n in (1, 4)),
        most_rows=1024,
        most_outputs=1024,
        folder=Path(os.environ["BATON_CACHE_DIR"]),
        threads=threads,
        device=isa,
        **rest,
    )
    return backend.build(isa if isa in ("reference", "triton") else "cpu", blueprint)


def outputs(runner, length, *, steps=(1024,), blocks=range(64), rotation=0):
    """The output rows for tokens 0 to `length`, computed in chunks whose sizes cycle through `steps`."""
    rows, sizes = [], itertools.cycle(steps)
    while (done := sum(map(len, rows))) < length:
        tokens = list(range(done, min(length, done + next(sizes))))
        runner.run([Chunk(tokens, done, list(blocks), rotation, len(tokens))], [])
        rows.append(runner.logits(len(tokens)))
    return np.concatenate(rows)


def assert_close(actual, expected, isa, dtype):
    """Some kernels round the left operand of a product too: by 2**-9 a term, or in float16 by 2**-12."""
    rounded = {"bfloat16": 2e-2, "float16": 2.5e-3} if isa in ("avx512_bf16", "triton") else {}
    share = rounded.get(dtype, 2e-5)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def assert_close_through_cache(actual, expected, isa, dtype, kv):
    (assert_close if kv == "float32" else assert_close_after_rounding)(actual, expected, isa, dtype)


def assert_close_after_rounding(actual, expected, isa, dtype):
    # A value that differs in its last bit now and then rounds to the next code, which moves the rows that
    # weigh it most. The rest must agree closely, and none may be far off.
    errors = np.abs(actual - expected).max(axis=1)
    usual = np.argsort(errors)[: len(errors) // 2]
    assert_close(actual[usual], expected[usual], isa, dtype)
    assert errors.max() < 0.03 * np.abs(expected).max()


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
