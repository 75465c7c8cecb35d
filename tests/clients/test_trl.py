"""TRL's own client of a vLLM server, and the published chat templates that its package collects."""

import re
from pathlib import Path

import pytest
import trl
from trl.generation import vllm_client

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from benchmarks.testbed.fleet import Fleet
from tests.services.gateway import chats, templates

FAMILIES = ("gemma", "glm", "gptoss", "llama3", "mistral", "phi", "qwen", "smollm")
PUBLISHED = [
    path
    for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))
    if path.name.startswith(FAMILIES) and not path.stem.endswith("_training")
]
ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|call|>", "<|tool_response>", "<turn|>")


@pytest.fixture(scope="module")
def client(smollm):
    flags = ["--logprobs-mode", "processed_logprobs", "--max-logprobs", "100"]  # as TRL starts its server
    with Fleet(smollm, gateway=flags) as fleet, pytest.MonkeyPatch.context() as patch:
        patch.setattr(vllm_client, "is_vllm_available", lambda: True)  # it needs vLLM only to send weights
        yield vllm_client.VLLMClient(fleet.url)


def assert_scoring_gives_the_same(client, made, n, temperature):
    prompts = [prompt for prompt in made["prompt_ids"] for _ in range(n)]
    sequences = [
        prompt + completion for prompt, completion in zip(prompts, made["completion_ids"], strict=True)
    ]
    scored = client.get_sequence_logprobs(sequences, list(map(len, prompts)), 100, temperature)
    assert scored["actual_logprobs"] == made["logprobs"]
    assert scored["actual_token_ids"] == made["logprob_token_ids"]
    assert {len(row) for rows in scored["logprobs"] for row in rows} == {100}


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("prompts", [["Once upon a time", "The sea is"], [[504, 3575, 282], [57, 1510]]])
def test_generated_tokens_have_the_log_probabilities_that_scoring_gives(client, prompts, temperature):
    made = client.generate(prompts, n=3, temperature=temperature, max_tokens=24)
    assert_scoring_gives_the_same(client, made, 3, temperature)


def test_a_chat_with_tools_does_too_and_after_a_reset(client):
    made = client.chat([chats.GO], n=2, max_tokens=24, tools=chats.TOOLS)
    assert_scoring_gives_the_same(client, made, 2, 1.0)
    client.reset_prefix_cache()
    assert_scoring_gives_the_same(client, made, 2, 1.0)


def test_a_regex_binds_what_is_generated(client, smollm):
    tokenizer = load_model(smollm, "m", GatewaySettings()).tokenizer
    made = client.generate(["Call"], n=4, structured_outputs_regex=r" [0-9]{3}-[0-9]{2}")
    assert all(
        re.fullmatch(r" \d{3}-\d{2}<\|im_end\|>", tokenizer.decode(ids)) for ids in made["completion_ids"]
    )


def test_a_weight_update_is_refused_by_name(client):
    with pytest.raises(Exception, match="no weight-transfer engine"):
        client.init_communicator()
    with pytest.raises(Exception, match="takes no weights over NCCL"):
        client.get_world_size()


@pytest.fixture(scope="module")
def bytes_folder(tmp_path_factory):
    return templates.write_tokenizer(tmp_path_factory.mktemp("bytes"))


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_template_loses_nothing_and_its_calls_are_read(bytes_folder, path):
    model = load_model(bytes_folder, "m", GatewaySettings(chat_template=str(path)))
    chats.check_nothing_is_left_out(model, range(40))
    chats.check_replies_are_taken_back(model, range(25))
    if model.prompter.knows_tools and "tool_calls" in model.template.source:  # SmolLM3's prints no calls
        chats.check_written_calls_are_read_back(model, range(4), ENDS_OF_TURN)
