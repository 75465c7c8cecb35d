"""SmolVLM's vision tower on its real weights."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from tests.engine.vision import towers

pytestmark = pytest.mark.timeout(1800)


def test_smolvlm_is_within_a_thousandth_of_transformers():
    files = ["*.json", "model.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files))
    banner = Image.new("RGB", (640, 120), "lightblue")
    ImageDraw.Draw(banner).text((20, 20), "Lighthouse", "darkred", font_size=72)
    oracle = towers.Oracle(folder)
    tiles = oracle.resized([banner])
    assert len(tiles) == 5  # four side by side, and the thumbnail
    ours = np.concatenate(towers.load(folder, max_patches=2048).encode(tiles))
    theirs = oracle.embeddings([banner])
    print(f"largest error: {np.abs(ours - theirs).max():.6f}, in values up to {np.abs(theirs).max():.1f}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.001)
