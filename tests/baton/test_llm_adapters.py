"""`LLM` with LoRA adapters."""

import shutil

import pytest

from baton import LLM, SamplingParams
from baton.lora.request import LoRARequest
from baton.sampling_params import StructuredOutputsParams
from benchmarks.testbed import checkpoints
from tests.baton.mock_hub import Hub
from tests.engine import lora

SEEDED = SamplingParams(seed=1, logprobs=1, prompt_logprobs=0, max_tokens=6)
TEXT = "A prompt that is long enough to fill a few blocks of the cache, and entries of the cache of scores."


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return checkpoints.write_tokenizer(checkpoints.write(tmp_path_factory.mktemp("base"), "llama"))


@pytest.fixture(scope="module")
def requests(base, tmp_path_factory):
    """They share a name and an id, which must not matter."""
    return [LoRARequest("a", 1, lora.write(tmp_path_factory.mktemp("lora"), base, seed)) for seed in (1, 2)]


@pytest.fixture(scope="module")
def llm(base):
    return LLM(base, enable_lora=True, max_lora_rank=8, dtype="float32")


def answers(llm, lora_request, count=1, params=SEEDED):
    results = llm.generate([TEXT] * count, params, lora_request=lora_request, use_tqdm=False)
    return [(each.outputs, each.prompt_logprobs, each.system_fingerprint) for each in results]


def test_it_scores_a_prompt_as_peft_does(llm, base, requests):
    (result,) = llm.generate(TEXT, SEEDED, lora_request=requests[0])
    tokens = result.prompt_token_ids
    expected = lora.oracle(requests[0].lora_path, base).all_logprobs(tokens)
    for row, token, scores in zip(expected, tokens[1:], result.prompt_logprobs[1:], strict=False):
        assert abs(scores[token].logprob - row[token]) < 0.001


def test_each_prompt_gets_what_it_would_alone_with_its_own_fingerprint(llm, base, requests):
    together = answers(llm, [*requests, None], 3)
    assert together[:2] == [answers(llm, request)[0] for request in requests]
    assert together[2:] == answers(LLM(base, dtype="float32"), None)
    assert [len(set(map(repr, column))) for column in zip(*together, strict=True)] == [3, 3, 3]

    pinned = SamplingParams(system_fingerprint=together[0][2])
    answers(llm, requests[0], params=pinned)
    with pytest.raises(ValueError, match="with that adapter"):
        answers(llm, requests[1], params=pinned)


def test_a_chat_keeps_its_adapter_while_its_grammar_compiles(llm, requests):
    params = SamplingParams(seed=1, logprobs=1, structured_outputs=StructuredOutputsParams(regex="[a-z]{9}"))
    chats = llm.chat([[{"role": "user", "content": "Hello"}]] * 2, params, lora_request=[None, requests[0]])
    (completed,) = llm.generate(chats[1].prompt_token_ids, params, lora_request=requests[0])
    assert chats[0].outputs != chats[1].outputs == completed.outputs


def test_a_path_gives_the_answers_of_what_it_holds_or_last_held(llm, requests, tmp_path):
    own = LoRARequest("latest", 3, str(tmp_path / "latest"))
    expected = [answers(llm, request) for request in requests]
    for request, its_answers in zip(requests, expected, strict=True):
        shutil.copytree(request.lora_path, own.lora_path, dirs_exist_ok=True)
        assert answers(llm, own) == its_answers

    weights = tmp_path / "latest" / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"lora_request: The adapter in .*latest .* written whole"):
        answers(llm, own)
    shutil.rmtree(own.lora_path)
    assert answers(llm, own) == expected[1]


def test_an_adapter_comes_from_the_hub_once(llm, requests, tmp_path):
    hub = Hub({path.name: path.read_bytes() for path in requests[0].lora_path.iterdir()})
    with hub.in_this_process(tmp_path):
        for _ in range(2):
            assert answers(llm, LoRARequest("a", 1, "owner/name")) == answers(llm, requests[0])
    assert sorted(hub.downloaded) == ["adapter_config.json", "adapter_model.safetensors"]


def test_bad_requests_are_refused_by_name(llm, base, requests, tmp_path):
    for given, message in [
        (str(tmp_path), "Expected a LoRARequest or None, but got str"),
        (requests, "2 entries for 1 prompts"),
        (LoRARequest("a", 1, ""), "lora_path must be"),
        (LoRARequest("a", 1, tmp_path / "none"), "There is no folder"),
        (LoRARequest("a", 1, base), "has no adapter_config.json"),
        (LoRARequest("a", 1, base / "config.json"), "is a file"),
        (LoRARequest("a", 1, lora.write(tmp_path, base, r=9)), "rank 9 .* max_lora_rank is 8"),
    ]:
        with pytest.raises(ValueError, match=f"lora_request: .*{message}"):
            answers(llm, given)
    with pytest.raises(ValueError, match="enable_lora=True"):
        answers(LLM(base), requests[0])


@pytest.mark.ranks
def test_two_ranks_and_a_draft_model_change_no_answer(tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 512}  # or no matrix would be divided
    base = checkpoints.write_tokenizer(checkpoints.write(tmp_path / "base", "llama", **wide))
    given = [None, *(LoRARequest("a", 1, lora.write(tmp_path / str(at), base, at)) for at in range(3))]
    expected = answers(LLM(base, enable_lora=True, max_loras=3), given, 4)
    divided = LLM(base, enable_lora=True, max_loras=2, tensor_parallel_size=2, speculative_model=base)
    assert answers(divided, given, 4) == expected
