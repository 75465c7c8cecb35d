"""When the tower loads and runs, what is kept of its outputs, and what is refused before it runs."""

import shutil
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from baton_config.settings import StartupError
from baton_engine.hooks import StepHooks
from baton_engine.loading import placement
from baton_engine.loading.devices import Card
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.sampling import SamplingRules
from baton_engine.settings import EngineSettings
from baton_engine.tokens import Prompt
from baton_engine.vision import tower_thread
from baton_engine.vision.tower import LazyTower, VisionTower
from baton_wire.cache_key import CacheKey
from baton_wire.images import ImageError
from baton_wire.scheduling import SchedulingClass
from tests.engine import driving
from tests.engine.vision import multimodal
from tests.engine.vision.multimodal import prompt_of, text
from tests.engine.vision.test_towers import edit, rewrite_tensors

TILES = list(np.random.default_rng(0).integers(256, size=(6, 24, 24, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda case: multimodal.write(tmp_path_factory.mktemp("model"), case))


@pytest.fixture
def copied(written, tmp_path):
    return shutil.copytree(written("idefics3"), tmp_path / "model")


@pytest.fixture
def engine(written):
    return driving.load(written("idefics3"))


def about(engine, *images, seed=0):
    """A prompt that shares no block with one of another seed."""
    return prompt_of(engine, text(4, seed), *images, text(5))


def change_tower(folder):
    rewrite_tensors(
        folder, lambda tensors: {name: each * (1 + ("connector" in name)) for name, each in tensors.items()}
    )


def test_streams_go_on_while_the_tower_loads(engine, monkeypatch):
    has_begun, may_end, load = threading.Event(), threading.Event(), VisionTower.__init__

    def slow_load(*arguments):
        has_begun.set()
        assert may_end.wait(60)
        load(*arguments)

    monkeypatch.setattr(VisionTower, "__init__", slow_load)
    monkeypatch.setattr(tower_thread, "CHECK_SECONDS", 0)  # or no step would have time to suspect a hang
    (expected,) = driving.generate(engine, [text(9)])
    assert not has_begun.is_set()
    prompt = about(engine, TILES[0])
    waiting = driving.add(engine, prompt, range(len(prompt), len(prompt) + 1))
    results = {waiting: [], (stream := driving.add(engine, text(9), range(9, 21), "other")): []}
    while len(results[stream]) < 12:
        driving.step(engine, results)
    assert (results[waiting], waiting.num_computed_tokens) == ([], 4)
    assert engine.step().idle_seconds == 0
    may_end.set()
    assert driving.finish(engine, results) == [*driving.generate(engine, [prompt], max_tokens=1), expected]


def test_the_queued_image_of_a_cancelled_request_is_not_encoded(engine, monkeypatch):
    has_begun, may_end, encode = threading.Event(), threading.Event(), LazyTower.encode

    def slow_encode(tower, image):
        has_begun.set()
        assert may_end.wait(60)
        return encode(tower, image)

    monkeypatch.setattr(LazyTower, "encode", slow_encode)
    prompt = about(engine, *TILES)
    sequence = driving.add(engine, prompt, range(len(prompt), len(prompt) + 1))
    engine.step()
    assert has_begun.wait(60)
    engine.remove(sequence)
    engine.step()
    may_end.set()
    while engine.step().idle_seconds == 0:
        pass
    assert engine.counters["tower_runs"] == 1


@pytest.fixture
def hang(engine, monkeypatch):
    """Load the tower, and make its later images block until the returned event is set."""
    if sys.platform != "linux":
        pytest.skip("not applicable: only Linux gives the CPU time of another thread")
    driving.generate(engine, [about(engine, TILES[5], seed=5)], max_tokens=1)
    may_end, encode = threading.Event(), LazyTower.encode
    monkeypatch.setattr(LazyTower, "encode", lambda *arguments: may_end.wait() and encode(*arguments))
    monkeypatch.setattr(tower_thread, "CHECK_SECONDS", 0.01)
    yield may_end
    may_end.set()


def test_a_hung_tower_hangs_the_step_and_the_answer_is_the_same_once_it_moves(engine, hang):
    class Rescue(StepHooks):
        """The worker's watchdog sees only what hangs inside `computing`."""

        @contextmanager
        def computing(self):
            if sequence.num_computed_tokens == 4:  # it has reached the image, so no chunk is left to run
                hang.set()
            yield

    prompt, tokens = about(engine, TILES[0]), []
    sequence = driving.add(engine, prompt, range(len(prompt), len(prompt) + 1))
    deadline = time.monotonic() + 60
    while not tokens and time.monotonic() < deadline:
        tokens = [token.sampled for token in engine.step(Rescue()).tokens]
    assert [tokens] == driving.generate(engine, [prompt], salt="other", max_tokens=1)


def test_a_tower_that_stays_hung_ends_the_engine_and_does_not_hold_up_its_closing(engine, hang, monkeypatch):
    monkeypatch.setattr(tower_thread, "GIVE_UP_SECONDS", 0.05)
    prompt, deadline = about(engine, TILES[0]), time.monotonic() + 60
    driving.add(engine, prompt, range(len(prompt), len(prompt) + 1))
    with pytest.raises(tower_thread.TowerHung):
        while time.monotonic() < deadline:
            engine.step()
    engine.close()


def test_a_tenant_reuses_embeddings_until_a_reset_and_no_other_tenant_does(engine):
    def tower_runs(seed, salt):
        driving.generate(engine, [about(engine, TILES[0], TILES[0], seed=seed)], salt=salt, max_tokens=1)
        return engine.counters["tower_runs"]

    assert [tower_runs(0, "a"), tower_runs(1, "a"), tower_runs(2, "b")] == [1, 1, 2]
    engine.reset_prefix_cache()
    engine.step()
    assert tower_runs(3, "a") == 3


@pytest.mark.parametrize("room", [0, 2])
def test_more_images_than_the_cache_holds_are_each_encoded_once(written, engine, monkeypatch, room):
    prompts = [about(engine, *TILES[:3]), about(engine, *TILES[3:], seed=1)]
    expected = driving.generate(engine, prompts)
    monkeypatch.setattr("baton_engine.vision.encoder_cache.CACHE_BYTES", room * 9 * 64 * 4)
    small = driving.load(written("idefics3"), max_num_batched_tokens=4)
    assert driving.generate(small, prompts) == expected
    assert small.counters["tower_runs"] == 6
    driving.generate(small, [about(small, TILES[0], seed=2)])
    assert small.counters["tower_runs"] == 7


def test_tenants_take_turns_at_the_tower(engine, monkeypatch):
    encoded, encode = [], LazyTower.encode
    monkeypatch.setattr(
        LazyTower, "encode", lambda tower, image: encoded.append(image) or encode(tower, image)
    )
    results = {}
    for tenant, tokens in {"a": about(engine, *TILES[:5]), "b": about(engine, TILES[5], seed=1)}.items():
        prompt = Prompt(tokens, tenant, CacheKey(), scheduling=SchedulingClass(tenant), images=tokens.images)
        reported = range(len(tokens), len(tokens) + 1)
        results[engine.add_choice(prompt, SamplingRules(driving.GREEDY), reported)] = []
    driving.finish(engine, results)
    assert encoded[1] == tokens.images[0].image


def test_weights_that_were_replaced_before_the_first_image_are_not_used(engine, copied):
    prompts, started = [about(engine, TILES[0])], driving.load(copied)
    shutil.copytree(copied, newer := copied.with_name("newer"))
    change_tower(newer)
    (newer / "model.safetensors").replace(copied / "model.safetensors")
    assert driving.generate(started, prompts) == driving.generate(engine, prompts)
    restarted = driving.load(copied)
    assert restarted.fingerprint.model != started.fingerprint.model == engine.fingerprint.model
    assert driving.generate(restarted, prompts) != driving.generate(engine, prompts)


def test_weights_that_were_overwritten_fail_only_the_requests_with_images(copied, tmp_path, caplog):
    engine = driving.load(copied, cache_dir=tmp_path / "cache")
    shutil.copytree(copied, newer := copied.with_name("newer"))
    change_tower(newer)
    (copied / "model.safetensors").write_bytes((newer / "model.safetensors").read_bytes())
    failure, picks = driving.generate(engine, [about(engine, TILES[0]), text(9)])
    assert (failure.code, len(picks)) == ("step_failed", 12)
    assert "was changed" in caplog.text


def test_the_fingerprint_covers_the_scale_of_pixels(engine, copied):
    edit(copied / "preprocessor_config.json", lambda config: config.update(image_mean=[0.1] * 3))
    assert driving.load(copied).fingerprint.model != engine.fingerprint.model


def test_a_model_whose_tower_cannot_run_serves_text_and_says_why(engine, copied):
    (copied / "preprocessor_config.json").unlink()
    failure, picks = driving.generate(driving.load(copied), [about(engine, TILES[0]), text(9)])
    assert [picks] == driving.generate(engine, [text(9)])
    assert failure.reason.startswith("This model takes no images. The model has no preprocessor_config.json")


@pytest.mark.parametrize(
    ("image", "runs", "message"),
    [
        ({"height": 20}, None, "24 x 20 pixels, but this model takes 24 x 24"),
        ({"pixels": b"short"}, None, "3 bytes for each"),
        ({"pixels": bytes(24 * 24 * 3)}, None, "do not match their digest"),
        ({}, ((4, 12),), "needs 9 tokens, but has 8"),
        ({}, ((3, 12),), "on tokens of id 9"),
        ({}, ((4, 8), (8, 13)), "in one run"),
    ],
)
def test_an_image_that_does_not_fit_its_tokens_fails_its_request(engine, image, runs, message):
    (placed,) = (prompt := about(engine, TILES[0])).images
    prompt.images = [replace(placed, image=replace(placed.image, **image), runs=runs or placed.runs)]
    (failure,) = driving.generate(engine, [prompt])
    assert failure.code == "invalid_request" and message in failure.reason


def test_an_image_that_must_run_in_one_step_is_refused_if_it_cannot(written):
    engine = driving.load(written("gemma 4, large"), max_num_seqs=2, max_num_batched_tokens=70)
    large, larger = (about(engine, np.zeros((60, 12 * columns, 3), np.uint8)) for columns in (14, 15))
    with pytest.raises(ImageError, match="raise --max-num-batched-tokens to 75"):
        engine.check_images(larger, larger.images)
    with pytest.raises(ImageError, match="must go on after its last image"):
        engine.check_images(large[:64], large.images)
    (failure,) = driving.generate(engine, [large], scored=True)
    assert "raise --max-num-seqs to 70" in failure.reason


def test_images_that_fill_whole_steps_take_turns_with_streams(written):
    engine = driving.load(written("gemma 3"), max_num_batched_tokens=36, speculation=False)
    prompt = about(engine, *TILES)
    driving.generate(
        engine, [about(engine, *TILES, seed=1)], max_tokens=1
    )  # so that no step awaits the tower
    images = driving.add(engine, prompt, range(len(prompt), len(prompt) + 1))
    results = {images: [], (stream := driving.add(engine, text(1), range(1, 100), "other")): []}
    counts = []
    while not results[images]:
        driving.step(engine, results)
        counts.append(len(results[stream]))
    assert len(counts) < 30
    assert all(later > earlier for earlier, later in zip(counts, counts[2:], strict=False))


@pytest.mark.parametrize(
    ("case", "before", "count", "after", "end"),
    [
        ("idefics3", 20, 1, 10, 32),  # the last whole block ends after the image
        ("idefics3", 26, 1, 3, 16),
        ("idefics3", 10, 3, 1, 32),  # the block before ends inside a tile too
        ("gemma 3", 20, 2, 1, 16),
    ],
)
def test_a_transfer_ends_where_decode_need_not_repeat_the_tower(written, case, before, count, after, end):
    engine = driving.load(written(case))
    prompt = prompt_of(engine, text(before), *TILES[:count], text(after))
    assert engine.transfer_end(driving.add(engine, prompt, range(len(prompt), len(prompt) + 1))) == end


def test_the_default_step_holds_an_image_of_the_processors_size(written, tmp_path):
    folder = shutil.copytree(written("gemma 4, large"), tmp_path / "model")
    edit(folder / "preprocessor_config.json", lambda config: config.update(max_soft_tokens=560))
    assert driving.load(folder).limits.max_tokens == 560


def test_a_cards_pool_leaves_room_for_the_tower(written, cache_folder):
    def pool_bytes(card_bytes, **flags):
        settings = EngineSettings(cache_dir=cache_folder, backend="triton", **flags)
        spec = ModelSpec.read_unsized(written("qwen3.5"), settings)
        return placement.resolve_settings(
            spec, settings, [Card("Stand-in", card_bytes, True)]
        ).kv_cache_memory

    tower_bytes = pool_bytes(2**32, language_model_only=True) - pool_bytes(2**32)
    assert tower_bytes > 16_384 * 144 * 4
    with pytest.raises(StartupError, match="less with --language-model-only"):
        pool_bytes(2**30)
