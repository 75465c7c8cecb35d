"""Vision towers on the Triton kernels: accuracy against transformers, and the promise."""

import numpy as np
import pytest
import torch

from baton_engine.settings import EngineSettings
from baton_engine.vision.tower import VisionTower
from tests.engine.vision import towers
from tests.kernels import toys
from tests.kernels.triton.card import HALF, INTERPRETED, swept

PICTURES = towers.PICTURES[1:] if INTERPRETED else towers.PICTURES


@pytest.fixture(scope="module", params=swept(towers.MAIN_CASES, []))
def folder(request, tmp_path_factory):
    return towers.write(tmp_path_factory.mktemp("tower"), request.param)


def encode_together_and_alone(folder, dtype, oracle):
    settings, images = EngineSettings(backend="triton"), oracle.resized(PICTURES)
    tower = VisionTower.load(folder, settings, dtype, towers.MAX_PATCHES)
    together = np.concatenate(tower.encode(images))
    toys.assert_same_bits(np.concatenate([tower.encode([image])[0] for image in images]), together)
    return together


@pytest.mark.usefixtures("self_test")
def test_float32_is_within_a_thousandth_of_transformers_alone_or_beside_other_images(folder):
    oracle = towers.Oracle(folder)
    ours = encode_together_and_alone(folder, "float32", oracle)
    np.testing.assert_allclose(ours, oracle.embeddings(PICTURES), rtol=0, atol=0.001)


def test_half_precision_is_no_further_from_float32_than_that_of_transformers(folder):
    oracle = towers.Oracle(folder)
    truth, ours = oracle.embeddings(PICTURES), encode_together_and_alone(folder, HALF, oracle)
    theirs = towers.Oracle(folder, getattr(torch, HALF)).embeddings(PICTURES)
    towers.assert_no_further(ours, theirs, truth)
