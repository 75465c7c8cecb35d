"""Decisions about an image, on a published model."""

import base64
import io

from PIL import Image

from benchmarks.testbed.fleet import Fleet

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue")
QUESTIONS = [
    {"type": "predicate", "instructions": "Is the image red?"},
    {
        "type": "choice",
        "instructions": "What colour is the image?",
        "choices": [{"value": each} for each in COLOURS],
    },
]


def message_with(colour):
    Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"role": "user", "content": [{"type": "input_image", "image_url": url}]}


def test_every_question_sees_the_image():
    with Fleet(MODEL, prefill=(), gateway=['--mm-processor-kwargs={"do_image_splitting": false}']) as fleet:

        def answers(colour, questions, salt):
            given, fields = [message_with(colour)], {"extra_body": {"cache_salt": salt}}
            return fleet.client.decisions.create(
                model=MODEL, input=given, questions=questions, **fields
            ).answers

        red, blue = (answers(colour, QUESTIONS, "together") for colour in ("red", "blue"))
        assert answers("red", QUESTIONS[1:], "alone") == red[1:]
    assert red[0].probability > blue[0].probability
    assert red[1].probabilities[0].probability > 2 * blue[1].probabilities[0].probability
