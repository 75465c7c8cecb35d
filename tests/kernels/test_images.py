"""Image rows, whole-image attention and M-RoPE on the CPU."""

import numpy as np
import pytest

from baton_kernels import ops
from baton_kernels.step import Chunk, ImageRows, StepInputs
from tests.kernels import images, toys
from tests.kernels.images import WIDTH
from tests.kernels.isas import every_isa

ROWS = np.ones((2, WIDTH), np.float32)


@every_isa
@pytest.mark.parametrize(("dtype", "kv"), [("float32", None), ("bfloat16", None), ("bfloat16", "int8")])
@pytest.mark.parametrize(("window", "sees_whole_images"), [(None, True), (20, True), (None, False)])
def test_a_prompt_with_images_matches_the_reference_in_any_chunks(isa, dtype, kv, window, sees_whole_images):
    images.check(isa, dtype, window, sees_whole_images, kv)


@pytest.mark.parametrize(("window", "first_seen"), [(None, [0] * 7), (2, [0, 0, 1, 2, 3, 4, 5])])
def test_a_query_sees_to_the_end_of_its_image_and_no_further_back_than_its_window(window, first_seen):
    """All scores are 0 and the values are one-hot, so a result shows which keys were seen."""
    one_hot = np.eye(16, dtype=np.float32)
    x = ops.Splice(ops.Embed(toys.given(one_hot)))
    attention = ops.Attention(x * 0.0, ops.CacheWrite(x, x, 16), 1.0, window, sees_whole_images=True)
    runner = images.runner(attention, "reference")
    runs = [ImageRows(1, one_hot[1:5]), ImageRows(5, one_hot[5:6])]
    runner.run([Chunk([0, 9, 9, 9, 9, 9, 6], 0, [0], 0, 7, images=runs)], [])
    expected = [list(range(*ends)) for ends in zip(first_seen, [1, 5, 5, 5, 5, 6, 7], strict=True)]
    assert [np.flatnonzero(row).tolist() for row in runner.logits(7)] == expected


def test_another_reader_of_the_embeddings_does_not_see_the_image():
    table = toys.inputs(3, WIDTH)
    x = ops.Embed(table)
    runner = images.runner(ops.Concat(ops.Splice(x), x, 1), "portable")
    runner.run([Chunk([0, 1, 2], 0, [0], 0, 3, images=[ImageRows(1, ROWS)])], [])
    toys.assert_same_bits(runner.logits(3), np.hstack([np.vstack([table.read()[:1], ROWS]), table.read()]))


def test_a_step_keeps_its_images_and_positions_as_columns():
    runner = images.runner(images.model(), "portable")
    chunks = [images.chunk(0, 290), images.chunk(290, 300)]
    launch = runner.launch(StepInputs.from_chunks(chunks))
    launch.result()
    toys.assert_same_bits(runner.logits(300), images.outputs(runner))


@pytest.mark.parametrize(
    ("takes_images", "fields", "message"),
    [
        (False, {"images": [ImageRows(0, ROWS)]}, "takes no images"),
        (True, {"images": [ImageRows(2, ROWS)]}, "outside their chunk"),
        (True, {"images": [ImageRows(-1, ROWS)]}, "outside their chunk"),
        (True, {"images": [ImageRows(0, ROWS), ImageRows(1, ROWS)]}, "overlap"),
        (True, {"images": [ImageRows(0, ROWS[:, :9])]}, "wrong width"),
        (True, {"rope_positions": np.zeros((3, 2), np.int64)}, "position on each axis"),
    ],
)
def test_images_that_do_not_fit_are_refused(takes_images, fields, message):
    runner = images.runner(images.model(images=takes_images), "portable")
    with pytest.raises(ValueError, match=message):
        runner.run([Chunk([1, 2, 3], 0, [0], **fields)], [])
