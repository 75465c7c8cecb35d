"""The stages that run text encoders and vision towers."""

import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from baton_engine.pooling import loader
from baton_engine.pooling.engine import EncoderEngine
from baton_engine.pooling.spec import EncoderSequence, EncoderSpec
from baton_engine.pooling.task import TaskOptions
from baton_engine.vision import checkpoint
from baton_engine.vision.patches import PixelScale
from baton_engine.vision.tower import TowerSpec, VisionTower
from baton_kernels.weights import Floats
from benchmarks.gpu import seeded, shapes
from benchmarks.gpu.setting import Setting, table_row, verdict


def _seconds(setting: Setting, work: Callable[[], object]) -> float:
    """Return the median time of some work, including the host's share and the copies."""
    moments = [time.perf_counter()]
    for _ in range(setting.size(7, 1)):
        work()
        moments.append(time.perf_counter())
    return float(statistics.median(np.diff(moments)))


def _embed(engine: EncoderEngine, texts: list[EncoderSequence]) -> Floats:
    waiting, vectors = deque(texts), []
    while waiting:
        vectors.append(engine.step(waiting))
    return np.concatenate(vectors)


def embedder(setting: Setting) -> Iterator[str]:
    settings, config = setting.engine_settings(), setting.config(shapes.EMBEDDER, layers=12)
    folder = seeded.write_config(setting.scratch / "embedder", config)
    spec = EncoderSpec.read(folder, settings, TaskOptions(pooling_type="CLS"))
    engine = loader.start(spec.with_tensors(seeded.SeededTensors(config["hidden_size"])), settings)
    generator, longest = random.Random(0), setting.size(512, 20)
    lengths = [16, *(generator.randint(16, longest) for _ in range(setting.size(999, 1)))]
    texts = [spec.sequence(generator.choices(range(3, 300), k=length)) for length in lengths]
    seconds = _seconds(setting, partial(_embed, engine, texts))
    yield table_row(shapes.EMBEDDER, f"Embedding texts of 16 to {longest} tokens", sum(lengths) / seconds)
    yield f"One text of 16 tokens takes {1e3 * _seconds(setting, partial(_embed, engine, texts[:1])):.2f} ms"
    alone = np.concatenate([_embed(engine, [text]) for text in texts[:100]])
    yield verdict("Same bits alone and among others", np.array_equal(alone, _embed(engine, texts)[:100]))


def tower(setting: Setting) -> Iterator[str]:
    settings, config = setting.engine_settings(), shapes.TOWER if setting.is_card else shapes.SMALL_TOWER
    folder, vision = seeded.write_config(setting.scratch / "tower", config), config["vision_config"]
    spec = TowerSpec.trace(
        checkpoint.read_config(folder, {}, settings.cache_folder),
        PixelScale((2 / 255,) * 3, (-1.0,) * 3),
        seeded.SeededTensors(vision["hidden_size"]),
    )
    side, generator = setting.size(1024, 64), np.random.default_rng(0)
    large, small = (
        generator.integers(256, size=(size, size, 3), dtype=np.uint8) for size in (side, side // 2)
    )
    patches = spec.count_patches(large)
    encoder = VisionTower(spec, settings, setting.dtype, patches)
    seconds = _seconds(setting, partial(encoder.encode, [large]))
    yield table_row(f"{shapes.HYBRID}'s vision tower", f"An image of {patches:,} patches", patches / seconds)
    (alone,), together = encoder.encode([small]), encoder.encode([small[::-1], small, small[:, ::-1]])
    yield verdict("Same bits alone and among others", np.array_equal(alone, together[1]))
