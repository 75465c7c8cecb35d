"""SmolVLM reads a screenshot, on its real weights."""

import pytest
from PIL import Image, ImageDraw
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from baton import LLM, SamplingParams
from baton.download import models
from baton.remote import Remote
from baton.verify.images import image_mixup
from baton.verify.target import Target
from baton_engine.settings import EngineSettings
from benchmarks.testbed.answers import answer_of, cached_tokens, counter
from benchmarks.testbed.rig import Rig
from tests.end_to_end.seeing import answer_through_a_kill, respond, tower_runs
from tests.services.gateway.images.seeing import said

pytestmark = pytest.mark.timeout(1800)

QUESTION = "What word is written in the window?"


def screenshot(word):
    image = Image.new("RGB", (1000, 240), "whitesmoke")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 1000, 36), "slategray")
    for index, colour in enumerate(("tomato", "gold", "limegreen")):
        draw.circle((22 + 26 * index, 18), 8, colour)
    draw.text((40, 100), word, "black", font_size=44)
    return image


def text_of(response):
    return response["choices"][0]["message"]["content"].lower()


@pytest.fixture(scope="module")
def smolvlm():
    return models.fetch_weights("HuggingFaceTB/SmolVLM-256M-Instruct", EngineSettings())


@pytest.fixture(scope="module")
def rig(smolvlm):
    with Rig(smolvlm) as rig:
        yield rig


def test_it_reads_a_word_with_the_same_bits_transferred_warm_through_a_kill_and_in_process(rig, smolvlm):
    chat = [said(screenshot("Lighthouse"), QUESTION)]
    cold, warm = (respond(rig, chat, cache_salt="same") for _ in range(2))
    assert "lighthouse" in text_of(cold)
    assert counter(rig, "prefill", "sent_tokens") > 256 and not rig.status()["transfers"]["recomputed"]
    assert (cached_tokens(cold), cached_tokens(warm) > 256) == (0, True)
    assert answer_of(cold) == answer_of(warm) == answer_through_a_kill(rig, chat)
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    output = LLM(smolvlm).chat(chat, params)[0].outputs[0]
    logprobs = [each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)]
    assert (output.token_ids, logprobs) == answer_of(cold)


def test_a_second_question_runs_no_tower_and_a_second_screenshot_gets_its_own_word(rig):
    assert "walnut" in text_of(respond(rig, [said(screenshot("Walnut"), QUESTION)], cache_salt="words"))
    runs = tower_runs(rig)
    respond(rig, [said(screenshot("Walnut"), "Describe it.")], cache_salt="words")
    assert tower_runs(rig) == runs
    assert "meadow" in text_of(respond(rig, [said(screenshot("Meadow"), QUESTION)], cache_salt="words"))


def test_the_prompt_is_that_of_transformers(rig, smolvlm):

    images, tokenizer = (
        [screenshot("A"), Image.new("RGB", (300, 500))],
        AutoTokenizer.from_pretrained(smolvlm),
    )
    processor = Idefics3Processor(AutoImageProcessor.from_pretrained(smolvlm, backend="pil"), tokenizer, 64)
    image = {"type": "image"}
    text = tokenizer.apply_chat_template(
        [said(image, "and", image, QUESTION)], add_generation_prompt=True, tokenize=False
    )
    ours = rig.post("/tokenize", {"messages": [said(images[0], "and", images[1], QUESTION)]}).json()["tokens"]
    assert ours == processor(images=[images], text=text)["input_ids"][0]


def test_verify_finds_no_mixup(rig):
    assert image_mixup(Target(Remote(rig.url, timeout=900), None)).result == "passed"
