"""`LLM` gives the HTTP server's tokens and log-probabilities, exactly."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton import LLM, SamplingParams
from baton.sampling_params import StructuredOutputsParams
from benchmarks.testbed.checkpoints import BOUNDARY
from benchmarks.testbed.fleet import Fleet

LONG = "A prompt long enough for the server to hand it to a prefill worker. " * 8
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "By city.", "parameters": CITY}}]
QUESTION = [{"role": "user", "content": "Is it <|im_end|> cold in Oslo?"}]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, max_num_seqs=4)


def params_of(fields):
    constraint = fields.get("structured_outputs")
    return SamplingParams(
        **fields | {"structured_outputs": constraint and StructuredOutputsParams(**constraint)}
    )


def by_name(logprobs):
    return {f"token_id:{token}": each.logprob for token, each in logprobs.items()}


def as_json(prompt_logprobs):
    return prompt_logprobs and [
        position and {str(token): dataclasses.asdict(each) for token, each in position.items()}
        for position in prompt_logprobs
    ]


def assert_completes_as_server(llm, server, prompts, fields):
    fields = {"logprobs": 2, "max_tokens": 12, "seed": 7} | fields
    results = llm.generate(prompts, params_of(fields), use_tqdm=False)
    body = {"prompt": prompts, "return_token_ids": True, "return_tokens_as_token_ids": True} | fields
    reply = server.post("/v1/completions", body).raise_for_status().json()
    choices = [(result, output) for result in results for output in result.outputs]
    for (result, output), choice in zip(choices, reply["choices"], strict=True):
        assert (result.seed, result.system_fingerprint) == (reply["seed"], reply["system_fingerprint"])
        assert (result.prompt_token_ids, output.token_ids) == (
            choice["prompt_token_ids"],
            choice["token_ids"],
        )
        assert (output.text, output.finish_reason) == (choice["text"], choice["finish_reason"])
        assert list(map(by_name, output.logprobs)) == choice["logprobs"]["top_logprobs"]
        assert output.cumulative_logprob == pytest.approx(
            sum(choice["logprobs"]["token_logprobs"]), rel=1e-12
        )
        assert as_json(result.prompt_logprobs) == choice.get("prompt_logprobs")
    return results


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"n": 3, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "seed": -5},
        {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3, "logit_bias": {70: 12}},
        {"structured_outputs": {"json": CITY}, "max_tokens": 30, "n": 2},
        {"stop": ["e", "an"], "min_tokens": 2, "include_stop_str_in_output": True},
        {"prompt_logprobs": 2, "n": 2},
        {"prompt_logprobs": 0, "n": 2, "max_tokens": 0},
        {"truncate_prompt_tokens": 3},
        {"allowed_token_ids": [253, 278, 265], "bad_words": ["a b", "c c"], "temperature": 2},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_list_of_prompts_gets_the_servers_answers(llm, tiny_server, fields):
    assert_completes_as_server(llm, tiny_server, ["Hello", LONG, "Hello", [5, 6, 7], LONG, "Hello"], fields)


def test_a_longrope_crossing_gets_the_servers_answers_under_the_same_settings(tiny_longrope):
    llm = LLM(tiny_longrope, kv_cache_dtype="int8", quantization="int8", logprobs_mode="raw_logits")
    engine = ["--kv-cache-dtype=int8", "--quantization=int8"]
    with Fleet(tiny_longrope, prefill=[], decode=[engine], gateway=["--logprobs-mode=raw_logits"]) as server:
        prompts = [list(range(100, 90 + BOUNDARY)), [9, 8]]
        results = assert_completes_as_server(llm, server, prompts, {"max_tokens": 30, "ignore_eos": True})
    assert len(results[0].outputs[0].token_ids) == 30


@pytest.mark.parametrize(
    "arguments",
    [
        {"messages": QUESTION},
        {"messages": QUESTION, "tools": TOOLS},
        {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}], "continue_final_message": True},
        {"messages": QUESTION, "add_generation_prompt": False},
    ],
    ids=lambda arguments: list(arguments)[-1],
)
def test_a_chat_gets_the_servers_answers(llm, tiny_server, arguments):
    fields = {"n": 2, "seed": 3, "max_tokens": 10, "prompt_logprobs": 1}
    (result,) = llm.chat(sampling_params=SamplingParams(logprobs=0, **fields), use_tqdm=False, **arguments)
    body = arguments | fields | {"logprobs": True, "return_token_ids": True}
    reply = tiny_server.post("/v1/chat/completions", body).raise_for_status().json()
    assert result.system_fingerprint == reply["system_fingerprint"]
    assert result.prompt_token_ids == reply["prompt_token_ids"]
    assert as_json(result.prompt_logprobs) == reply["prompt_logprobs"]
    for output, choice in zip(result.outputs, reply["choices"], strict=True):
        assert (output.token_ids, output.text) == (choice["token_ids"], choice["message"]["content"])
        own = [each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)]
        assert own == [entry["logprob"] for entry in choice["logprobs"]["content"]]


def test_a_call_of_a_strict_tool_is_bound_by_the_servers_grammar(smollm, server):
    llm, messages = LLM(smollm), [{"role": "user", "content": "Call the weather tool for Paris."}]
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    fields = {"seed": 1, "temperature": 0.7, "max_tokens": 30, "logit_bias": {44: 6}}  # "<" opens a call
    (output,) = llm.chat(messages, SamplingParams(**fields), tools=tools)[0].outputs
    body = {"messages": messages, "tools": tools, "return_token_ids": True} | fields
    (choice,) = server.post("/v1/chat/completions", body).raise_for_status().json()["choices"]
    arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
    assert output.token_ids == choice["token_ids"]
    assert arguments in output.text and json.loads(arguments)["city"] in CITY["properties"]["city"]["enum"]


def tokens(results):
    return [tuple(result.outputs[0].token_ids) for result in results]


def test_equal_prompts_with_one_seed_get_different_samples_that_repeat(llm):
    rollouts = tokens(llm.generate(["p"] * 4, SamplingParams(seed=1)))
    assert len(set(rollouts)) == 4
    assert tokens(llm.generate(["p"] * 4, [SamplingParams(seed=1) for _ in range(4)])) == rollouts
    assert tokens(llm.generate(["q", "p"] * 4, SamplingParams(seed=1)))[1::2] == rollouts
    assert len(set(tokens(llm.chat([QUESTION] * 4, SamplingParams(seed=1))))) == 4


def test_prompts_with_their_own_params_get_what_they_would_alone(llm):
    choice = StructuredOutputsParams(choice=["yes", "no"])
    params = [
        SamplingParams(seed=1),
        SamplingParams(seed=2),
        SamplingParams(seed=1, structured_outputs=choice),
    ]
    together = llm.generate(["p"] * 3, params, priority=[2, 1, 0])
    assert [each.outputs for each in together] == [llm.generate("p", own)[0].outputs for own in params]
    assert together[2].outputs[0].text in choice.choice


def test_the_llms_seed_repeats_a_script_whose_calls_have_none(tiny_llama):
    def script(seed):
        llm = LLM(tiny_llama, seed=seed)
        return tokens([*llm.generate("p"), *llm.generate("p"), *llm.chat(QUESTION)])

    first = script(0)
    assert script(0) == first
    assert len({*first, *script(1)}) == 6


def test_the_reported_fingerprint_brings_back_the_date_that_a_template_printed(llm):
    template = "{{ strftime_now('%Y-%m-%d') }} {{ prefix }}{% for m in messages %}{{ m.content }}{% endfor %}"
    asked = {"chat_template": template, "chat_template_kwargs": {"prefix": "Q: "}}
    (today,) = llm.chat(QUESTION, **asked)
    earlier = today.system_fingerprint.rpartition("-")[0] + "-20250726"
    (result,) = llm.chat(QUESTION, SamplingParams(system_fingerprint=earlier), **asked)
    assert (result.prompt[:16], result.system_fingerprint) == ("2025-07-26 Q: Is", earlier)
    with pytest.raises(ValueError, match="system_fingerprint"):
        llm.chat(QUESTION, SamplingParams(system_fingerprint=earlier))


def test_calls_from_several_threads_get_what_they_would_alone(llm):
    def ask(number):
        results = llm.generate(
            [f"{number}", LONG], SamplingParams(n=2, seed=number, logprobs=1), use_tqdm=False
        )
        return [result.outputs for result in results]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(16))) == list(map(ask, range(16)))


def test_a_draft_model_and_ranks_change_no_answer_and_end_with_the_llm(llm, tiny_llama):
    params, before = (
        SamplingParams(seed=1, logprobs=2, stop="ing", max_tokens=30),
        psutil.Process().children(),
    )
    other = LLM(tiny_llama, speculative_config={"model": tiny_llama}, tensor_parallel_size=2)
    assert other.generate(LONG, params)[0].outputs == llm.generate(LONG, params)[0].outputs
    (rank,) = set(psutil.Process().children()) - set(before)
    del other
    assert not rank.is_running()
