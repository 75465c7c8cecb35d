"""The promise with images, through real processes and in `LLM`, on small seeded models."""

import json

import numpy as np
import pytest

from baton import LLM, SamplingParams
from baton.cli import main
from baton.remote import Remote
from baton.verify.images import image_mixup
from baton.verify.target import Target
from benchmarks.testbed.answers import answer_of, at_once, cached_tokens, wait_for_counter
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.rig import Rig
from tests.end_to_end.seeing import answer_through_a_kill, body, respond, tower_runs
from tests.engine.vision import multimodal, towers
from tests.services.gateway.images import seeing
from tests.services.gateway.images.seeing import noise, said, saved

PHOTO, SCREEN = noise(84, 48), noise(24, 48, seed=1)
STORY = "Look closely at what follows, and tell me. "
CHAT = [said(STORY, PHOTO, STORY), said("A photo.", role="assistant"), said(SCREEN, "And this?")]
SAMPLED = {"temperature": 1, "seed": 5}


def written(folder, case):
    multimodal.write(folder, case)
    family = towers.CASES[multimodal.CASES[case][0]][0].removesuffix("_moe").replace("smolvlm", "idefics3")
    return seeing.write_tokenizer(folder, family)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("seeing"), "idefics3")


@pytest.fixture(scope="module")
def rig(folder):
    with Rig(folder) as rig:
        yield rig


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder)


def in_process(call, prompt, **sampling):
    params = SamplingParams(
        **{"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0} | sampling
    )
    output = call(prompt, params, use_tqdm=False)[0].outputs[0]
    return output.token_ids, [
        each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)
    ]


def assert_one_answer(fleet, llm):
    """Whether its KV is transferred, cached, or computed in one process."""
    cold, warm = (respond(fleet, CHAT, cache_salt="same", **SAMPLED) for _ in range(2))
    wait_for_counter(fleet, "prefill", "sent_tokens", 1)
    assert not fleet.status()["transfers"]["recomputed"]
    assert (cached_tokens(cold), cached_tokens(warm) > 0) == (0, True)
    assert answer_of(cold) == answer_of(warm) == in_process(llm.chat, CHAT, **SAMPLED)


def test_an_answer_is_the_same_transferred_warm_and_in_process(rig, llm):
    assert_one_answer(rig, llm)


def test_an_answer_is_the_same_in_a_batch_and_through_a_killed_worker(rig):
    chats = [CHAT, [said(SCREEN, STORY)], [said(STORY)], [said(PHOTO, PHOTO)]]
    alone = [answer_of(respond(rig, each)) for each in chats]
    assert at_once(lambda each: answer_of(respond(rig, each)), chats) == alone
    assert answer_through_a_kill(rig, CHAT) == alone[0]


def test_a_second_question_runs_no_tower(folder):
    tile = noise(48, 48, seed=2)
    with Fleet(folder) as fleet:
        _, second = (respond(fleet, [said(STORY, tile, each)], cache_salt="a") for each in ("What?", "Red?"))
        assert cached_tokens(second) > 100
        # Counters come with heartbeats. These two show that each worker has reported its last work.
        wait_for_counter(fleet, "prefill", "sent_tokens", 1)
        wait_for_counter(fleet, "decode", "cached_tokens", cached_tokens(second))
        assert tower_runs(fleet) == 5  # four tiles and a thumbnail


def test_another_image_shares_only_the_text_before_it(rig):
    tile, salt = noise(48, 48, seed=2), {"cache_salt": "pixel"}
    (changed := tile.copy()).putpixel((0, 0), (0, 0, 0))
    first = respond(rig, [said(STORY, tile, "What is it?")], **salt)
    other = respond(rig, [said(STORY, changed, "What is it?")], **salt)
    assert (
        answer_of(first) != answer_of(other) == answer_of(respond(rig, [said(STORY, changed, "What is it?")]))
    )
    assert 0 < cached_tokens(other) <= len(f"|user:{STORY}|<row_1_col_1>")


def test_the_scores_of_a_prompt_are_not_those_of_a_cached_one_with_another_image(rig):
    def scores(image, **salt):
        return respond(rig, [said(image, STORY)], prompt_logprobs=0, **salt)["prompt_logprobs"]

    first, second = noise(48, 48, seed=3), noise(48, 48, seed=4)
    assert scores(first, cache_salt="scores") != scores(second, cache_salt="scores") == scores(second)


def test_verify_finds_no_mixup(rig):
    assert image_mixup(Target(Remote(rig.url), None)).result == "passed"


def test_llm_takes_an_image_in_each_of_vllms_forms(llm):
    expected = in_process(llm.chat, [said(PHOTO, "Hi")])
    for part in (
        {"type": "image_pil", "image_pil": PHOTO},
        {"type": "image", "image": PHOTO.convert("RGBA")},
    ):
        assert in_process(llm.chat, [said(part, "Hi")]) == expected
    text = "<|im_start|>user:<image>Hi<|im_end|><|im_start|>assistant:"
    for image in (PHOTO, [PHOTO], np.asarray(PHOTO), saved(PHOTO), seeing.data_url(PHOTO)):
        assert in_process(llm.generate, {"prompt": text, "multi_modal_data": {"image": image}}) == expected
    short, expanded = (
        llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, use_tqdm=False)[
            0
        ].prompt_token_ids
        for images in ([], [PHOTO])
    )
    for tokens in (short, expanded):
        prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"image": PHOTO}}
        assert in_process(llm.generate, prompt) == expected


def test_a_sample_does_not_depend_on_the_other_images_of_its_call(llm):
    chats, params = [[said(noise(48, 48, seed), "Hi")] for seed in (5, 6)], SamplingParams(**SAMPLED)
    together, alone = (llm.chat(given, params, use_tqdm=False)[-1] for given in (chats, chats[1:]))
    assert together.outputs == alone.outputs


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"image": [PHOTO, PHOTO]}, "needs <image> once for each image. It has 1 of them"),
        ({"video": PHOTO}, 'only "image"'),
        ({"image": np.zeros((8, 8, 3))}, "of type ndarray"),
        ({"image": saved(PHOTO)[:99]}, "damaged"),
    ],
)
def test_llm_says_what_is_wrong_with_an_image(llm, data, message):
    with pytest.raises(ValueError, match=message):
        llm.generate({"prompt": "<image>Hi", "multi_modal_data": data})


@pytest.mark.bits
def test_run_batch_gives_the_servers_answer(rig, folder, tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body(CHAT)}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    main(
        [
            "run-batch",
            "--model",
            str(folder),
            "-i",
            str(tmp_path / "in.jsonl"),
            "-o",
            str(tmp_path / "out.jsonl"),
        ]
    )
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert answer_of(row["response"]["body"]) == answer_of(respond(rig, CHAT))


@pytest.mark.bits
@pytest.mark.parametrize(
    "case", ["smolvlm", "gemma 3", "gemma 4, small", "gemma 4, large", "mistral 3", "qwen3.5"]
)
def test_every_family_has_one_answer(tmp_path, case):
    with Fleet(written(tmp_path, case)) as fleet:
        assert_one_answer(fleet, LLM(tmp_path))


@pytest.mark.ranks
def test_two_ranks_give_the_answer_of_one(folder, llm):
    with Fleet(
        folder, prefill=[["--tensor-parallel-size=2"]], decode=[["--tensor-parallel-size=2"]]
    ) as fleet:
        assert_one_answer(fleet, llm)
