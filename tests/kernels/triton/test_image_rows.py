"""Image rows, whole-image attention and M-RoPE on the Triton kernels."""

import pytest

from tests.kernels import images
from tests.kernels.triton.card import HALF, swept

CASES = [(HALF, 20, True, None), (HALF, None, True, "fp8_e4m3"), ("float32", None, True, None)]
CASES += [(HALF, None, False, None)]


@pytest.mark.parametrize(("dtype", "window", "sees_whole_images", "kv"), swept(CASES, CASES[:1]))
def test_a_prompt_with_images_matches_the_reference_in_any_chunks(dtype, window, sees_whole_images, kv):
    images.check("triton", dtype, window, sees_whole_images, kv)
