import os

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HALF = "float16" if INTERPRETED else "bfloat16"  # the interpreter multiplies and rounds bfloat16 wrongly

every_dtype = pytest.mark.parametrize("dtype", ["float32", HALF])
