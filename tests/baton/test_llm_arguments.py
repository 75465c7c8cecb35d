"""What `LLM` takes, what it refuses, and what its results say."""

import logging
import re
from functools import partial

import numpy as np
import pytest
from tqdm import tqdm

from baton import LLM, EngineArgs, SamplingParams, TextPrompt, TokensPrompt
from baton.sampling_params import StructuredOutputsParams
from baton.utils.argparse_utils import FlexibleArgumentParser
from baton_engine.engine import Engine
from tests import gguf_files

GREEDY = SamplingParams(temperature=0)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, max_model_len=100)


def test_every_form_of_a_prompt_gives_the_same_output(llm):
    ids = llm.get_tokenizer().encode("Hello there")
    forms = ["Hello there", TextPrompt(prompt="Hello there"), TokensPrompt(prompt_token_ids=ids), ids]
    results = [*llm.generate([*forms, np.array(ids)], GREEDY), *(llm.generate(f, GREEDY)[0] for f in forms)]
    assert all((each.prompt_token_ids, each.outputs) == (ids, results[0].outputs) for each in results)
    assert [each.prompt for each in results[:4]] == ["Hello there", "Hello there", None, None]
    assert len({each.request_id for each in results}) == 9
    assert llm.generate([]) == llm.chat([]) == []


def test_stop_reason_names_the_string_or_the_token(llm):
    def output(**fields):
        return llm.generate("Hello", SamplingParams(seed=np.int64(1), **fields))[0].outputs[0]

    free = output()
    assert (free.finish_reason, free.stop_reason, free.cumulative_logprob) == ("length", None, None)
    by_token = output(stop_token_ids=[free.token_ids[3]])
    assert (by_token.token_ids, by_token.stop_reason) == (free.token_ids[:4], free.token_ids[3])
    by_text = output(stop=free.text[10:16])
    assert (by_text.text, by_text.stop_reason) == (free.text[:10], free.text[10:16])
    by_eos = output(logit_bias={llm.get_tokenizer().eos_token_id: 100})
    assert (by_eos.finish_reason, by_eos.stop_reason) == ("stop", None)
    assert (output(detokenize=False).text, output(detokenize=False).token_ids) == ("", free.token_ids)


@pytest.mark.parametrize("max_tokens", [None, 8192])
def test_the_end_of_the_context_ends_an_output(llm, max_tokens):
    (result,) = llm.generate([5] * 90, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (10, "length")


def test_cached_tokens_follow_the_salt_and_a_reset(llm):
    def num_cached(**more):
        return llm.generate({"prompt_token_ids": list(range(200, 240))} | more)[0].num_cached_tokens

    assert [num_cached(), num_cached(), num_cached(cache_salt="other")] == [0, 32, 0]
    assert llm.reset_prefix_cache()
    assert num_cached() == 0


def test_the_progress_bar_counts_prompts_and_can_be_switched_off(llm, capsys):
    llm.generate(["a", "b", "c"], use_tqdm=partial(tqdm, unit="prompt"))
    assert re.search(r"3/3 .*prompt.*tokens/s", capsys.readouterr().err)
    llm.generate("a", use_tqdm=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0}, {"temperature": -1}, {"temperature": float("nan")}, {"top_p": 2}, {"max_tokens": 0},
        {"seed": 1.5}, {"stop": [1]}, {"bad_words": [""]}, {"allowed_token_ids": []}, {"best_of": 2},
        {"logits_processors": [len]}, {"stop": "a", "detokenize": False},
        {"structured_outputs": StructuredOutputsParams()},
        {"structured_outputs": StructuredOutputsParams(regex="a", choice=["a"])},
        {"structured_outputs": StructuredOutputsParams(regex="a", whitespace_pattern=" ")},
    ],
)  # fmt: skip
def test_bad_sampling_params_are_refused_by_name(fields):
    with pytest.raises(ValueError, match=rf"\b{next(iter(fields))}\b"):
        SamplingParams(**fields)


def test_bad_calls_are_refused_by_name_before_any_work(llm, monkeypatch):
    started = []
    monkeypatch.setattr(Engine, "add_choice", lambda *arguments: started.append(arguments))
    changed = SamplingParams()
    changed.top_k = -7
    schema = SamplingParams(structured_outputs=StructuredOutputsParams(json={"type": "nothing"}))
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    calls = {
        r"prompts\[1\]: There is no text": lambda: llm.generate(["a", ""]),
        r"prompts\[1\]: .*too long.*max_model_len": lambda: llm.generate(["a", "a " * 200]),
        r"prompts\[1\]: .*token id 999999": lambda: llm.generate([[1], [999_999]]),
        r"prompts\[1\]: .*integers": lambda: llm.generate(["a", [1.5]]),
        r"prompts\[0\]: .*surrogate": lambda: llm.generate("\ud800"),
        r"prompts\[0\]: .*type bytes": lambda: llm.generate([b"a"]),
        "prompts must be a list": lambda: llm.generate(None),
        "multi_modal_data": lambda: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}),
        "sampling_params has 1 entries for 2": lambda: llm.generate(["a", "b"], [GREEDY]),
        r"sampling_params\[1\]: .*top_k": lambda: llm.generate(["a", "b"], [GREEDY, changed]),
        "sampling_params: Expected": lambda: llm.generate("a", {"temperature": 0}),
        "max_logprobs": lambda: llm.generate("a", SamplingParams(logprobs=21)),
        "structured_outputs.json": lambda: llm.generate(["a", "b"], [GREEDY, schema]),
        "lora_request": lambda: llm.generate("a", lora_request=object()),
        "priority": lambda: llm.generate("a", priority=[1, 2]),
        "padding in tokenization_kwargs": lambda: llm.generate("a", tokenization_kwargs={"padding": True}),
        "messages must be a list": lambda: llm.chat("Hello"),
        r"Conversation 1: .*messages\[0\].role": lambda: llm.chat([HELLO, [{"role": "robot"}]]),
        "image_url": lambda: llm.chat(image),
        r"tools\[0\]": lambda: llm.chat(HELLO, tools=[{"name": "f"}]),
        "chat_template 'none.jinja'": lambda: llm.chat(HELLO, chat_template="none.jinja"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotImplementedError, match="beam_search"):
        llm.beam_search(["a"], None)
    assert not started


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float16"}, {"max_model_length": 9}, {"max_loras": 0}, {"tokenizer": "another/one"},
        {"enable_prefix_caching": "maybe"}, {"pipeline_parallel_size": 2}, {"hf_overrides": len},
        {"seed": "1"}, {"nnodes": 2}, {"max_model_len": 10**8}, {"require_fingerprint": "fp_0"},
    ],
)  # fmt: skip
def test_settings_that_cannot_be_honoured_are_refused_by_name(tiny_llama, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        LLM(tiny_llama, **settings)


def test_settings_that_cannot_matter_each_give_a_warning(tiny_llama, llm, caplog):
    idle = {"trust_remote_code": True, "swap_space": 4, "tokenizer_mode": "mistral", "port": 1}
    with caplog.at_level(logging.WARNING):
        other = LLM(tiny_llama, **idle, tokenizer=tiny_llama, enable_lora=False, quantization=None)
    assert [message.split()[0] for message in caplog.messages] == list(idle)
    assert other.generate("a", GREEDY)[0].outputs == llm.generate("a", GREEDY)[0].outputs


def test_a_script_can_take_the_settings_from_its_command_line(tiny_llama):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(tiny_llama))
    args = parser.parse_args(["--max_model_len", "50", "--no-enable-prefix-caching"])
    for llm in (LLM(**vars(args)), LLM.from_engine_args(EngineArgs.from_cli_args(args))):
        params = SamplingParams(max_tokens=None, ignore_eos=True)
        _, (result,) = (llm.generate([5] * 40, params) for _ in range(2))
        assert (len(result.outputs[0].token_ids), result.num_cached_tokens) == (10, 0)


def test_a_gguf_file_loads_with_its_tokenizer_and_sampling_defaults(tmp_path):
    metadata, tensors = gguf_files.contents(tmp_path / "source")
    file = gguf_files.save(tmp_path / "model.gguf", metadata | {"general.sampling.top_k": 1}, tensors)
    llm = LLM(file)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1)
    (result,) = llm.generate("Hello")
    assert result.outputs == llm.generate("Hello", GREEDY)[0].outputs
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == "Hello"


def test_a_later_llm_finds_its_prompt_on_the_kv_disk(tiny_llama, tmp_path):
    first, second = (LLM(tiny_llama, kv_disk_cache=tmp_path).generate([7] * 200, GREEDY)[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 192)
    assert first.outputs == second.outputs
