"""Ordinary use, on real weights."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.end_to_end.api.asking import EOS, chat, complete, tokenize

QUESTION = "What is the capital of France?"


def test_chat_answers_ends_its_turn_and_streams_the_same(server):
    whole = chat(server, QUESTION, logprobs=True, top_logprobs=3)
    (choice,) = ChatCompletion.model_validate(whole.to_dict()).choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", EOS)
    for entry in choice.logprobs.content:
        likeliest, *others = entry.top_logprobs
        assert (likeliest.bytes, likeliest.logprob, len(others)) == (entry.bytes, entry.logprob, 2)

    options = {"include_usage": True}
    *chunks, last = chat(server, QUESTION, logprobs=True, top_logprobs=3, stream=True, stream_options=options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    streamed = [each for chunk in chunks[1:] for each in chunk.choices[0].logprobs.content]  # after the role
    assert streamed == choice.logprobs.content
    assert (last.choices, last.usage, last.system_fingerprint) == ([], whole.usage, whole.system_fingerprint)
    assert all(chunk.choices and not chunk.usage for chunk in chat(server, QUESTION, stream=True))


@pytest.mark.parametrize(("stop", "text"), [(None, "😀語😀語"), ("語", "😀"), ("語😀", "😀")])
def test_characters_that_span_tokens_stream_whole(server, stop, text):
    prompt = "😀語" * 8
    asked = {"max_tokens": len(tokenize(server, "😀語😀語")), "stop": stop}
    (whole,) = Completion.model_validate(complete(server, prompt, **asked).to_dict()).choices
    choices = [chunk.choices[0] for chunk in complete(server, prompt, stream=True, **asked)]
    assert "".join(choice.text for choice in choices) == whole.text == text
    assert [token for choice in choices for token in choice.token_ids] == whole.token_ids
    assert len(whole.token_ids) > len(text)


def test_a_reply_sent_back_with_parts_nulls_and_a_developer_role_makes_the_plain_prompt(server):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    said = chat(server, plain, max_tokens=8).choices[0].message
    again = {"role": "user", "content": "And of Italy?"}
    expected = chat(server, [*plain, {"role": "assistant", "content": said.content}, again], max_tokens=8)
    dressed = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
        said.model_dump(),
        again,
    ]
    nulls = dict.fromkeys(["n", "seed", "stop", "tools", "top_p", "logit_bias", "response_format", "stream"])
    reply = chat(server, dressed, max_completion_tokens=8, user="x" * 2**21, **nulls)
    assert (reply.prompt_token_ids, reply.choices) == (expected.prompt_token_ids, expected.choices)
    assert "Rome" in reply.choices[0].message.content


def test_responses_give_what_chat_gives(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    expected = chat(server, messages, logprobs=True)
    asked = {
        "model": server.model,
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}],
        "temperature": 0,
        "include": ["message.output_text.logprobs"],
    }
    with server.client.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    (choice,) = expected.choices
    for response in (server.client.responses.create(**asked), streamed):
        assert response.output_text == "".join(deltas) == choice.message.content
        assert (response.status, response.usage.total_tokens) == ("completed", expected.usage.total_tokens)
        assert [entry.logprob for entry in response.output[0].content[0].logprobs] == [
            entry.logprob for entry in choice.logprobs.content[:-1]
        ]


def test_echo_scores_a_text_with_the_bits_that_generated_it(server):
    prompt = "The capital of France is"
    (made,) = complete(server, prompt, max_tokens=6, logprobs=2, echo=True).choices
    scores = made.logprobs
    assert made.text.startswith(prompt + " Paris") and "".join(scores.tokens) == made.text
    assert scores.text_offset == [len("".join(scores.tokens[:end])) for end in range(len(scores.tokens))]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)

    ids = made.prompt_token_ids + made.token_ids
    scored = complete(server, ids, max_tokens=0, logprobs=2, echo=True)
    assert (scored.choices[0].text, scored.choices[0].logprobs) == (made.text, scores)
    assert (scored.usage.completion_tokens, scored.choices[0].finish_reason) == (0, "length")
    (chunk,) = complete(server, ids, max_tokens=0, logprobs=2, echo=True, stream=True)
    assert chunk.choices == scored.choices


def test_lost_prompt(server):
    """A client dropped a long prompt and sent only BOS. The server doubled that, and answered."""
    for dropped in ("", "<|im_start|>", "<|im_start|><|im_start|>"):
        for send in (complete, chat):
            with pytest.raises(openai.BadRequestError) as refusal:
                send(server, dropped, stream=True)
            assert refusal.value.code == "empty_prompt"

    bos = tokenize(server, "<|im_start|>")
    templated = chat(server, "Hi", max_tokens=1).prompt_token_ids
    assert [templated[0]] == bos != [templated[1]]
    assert complete(server, "<|im_start|>" * 2 + "Hi", max_tokens=1).choices[0].prompt_token_ids[:-1] == bos

    (card,) = server.client.models.list().data
    assert f"The context limit is {card.max_model_len:,} tokens" in server.gateway.log()
    with pytest.raises(openai.BadRequestError, match=f"holds {card.max_model_len:,}.*the model allows"):
        chat(server, "word " * card.max_model_len, stream=True)
