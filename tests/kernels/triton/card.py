import os

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HALF = "float16" if INTERPRETED else "bfloat16"  # the interpreter multiplies and rounds bfloat16 wrongly

every_dtype = pytest.mark.parametrize("dtype", ["float32", HALF])


def swept(cases, usual):
    """Parameters of which only the `usual` ones are in `make test`. `make test-triton` has them all."""
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case], marks=[] if case in usual else pytest.mark.sweep
        )
        for case in cases
    ]
