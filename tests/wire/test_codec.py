"""How images travel between a gateway and a worker."""

import pytest

from baton_wire import codec
from baton_wire.images import Image, PromptImage
from baton_wire.messages import Choice, Generate, Prefill, PromptChoices, Sampling, Warm

FIRST, SECOND = Image.of(1, 2, b"abcdef"), Image.of(2, 1, b"uvwxyz")
IMAGES = tuple(PromptImage(image, ((at, at + 1),)) for at, image in enumerate([FIRST, FIRST, SECOND]))
MESSAGES = [
    Generate("r", [PromptChoices([9] * 3, 1, [Choice("a")], images=IMAGES)], Sampling()),
    Prefill("r", "a", "t", [9] * 3, 0, "fixed", "", "", "", images=IMAGES),
    Warm("r", "a", [9] * 3, "long", "", images=IMAGES),
]


@pytest.mark.parametrize("message", MESSAGES)
def test_each_distinct_image_is_sent_once_without_a_copy_and_under_the_seal(message):
    frames = codec.Numbering().seal(message)
    assert (
        list(map(id, frames[3:])) == [id(FIRST.pixels), id(SECOND.pixels)] and FIRST.pixels not in frames[1]
    )
    assert codec.encode(codec.decode(frames)) == codec.encode(message)  # `==` would skip the pixels
    for damaged in ([*frames[:4], b"uvwxyZ"], frames[:4], frames[:3], [*frames[:3], frames[4], frames[3]]):
        with pytest.raises(codec.MalformedMessage):
            codec.decode(damaged)
