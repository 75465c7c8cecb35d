"""The `openai` client's calls, with Baton's own fields given beside OpenAI's."""

import secrets

CRAMPED_CONTEXT = 512
THINKER_VOCABULARY = 49_216  # padded beyond the tokenizer's
EOS = 2

_OWN_FIELDS = {
    "allowed_token_ids", "bad_words", "cache_salt", "chat_template_kwargs", "ignore_eos", "min_p",
    "min_tokens", "repetition_penalty", "return_token_ids", "stop_token_ids", "top_k",
}  # fmt: skip


def _call(create, fleet, fields, own=_OWN_FIELDS):
    """Greedy and cold, unless `fields` say otherwise."""
    fields = {"temperature": 0, "return_token_ids": True, "cache_salt": secrets.token_hex(8)} | fields
    extra = {name: fields.pop(name) for name in own & fields.keys()}
    return create(**{"model": fleet.model} | fields, extra_body=extra)


def complete(fleet, prompt, **fields):
    own = _OWN_FIELDS | {"response_format"}
    return _call(fleet.client.completions.create, fleet, {"prompt": prompt} | fields, own)


def chat(fleet, messages, **fields):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return _call(fleet.client.chat.completions.create, fleet, {"messages": messages} | fields)


def bits(choice):
    """Of a completion that asked for log-probabilities."""
    return choice.token_ids, choice.logprobs.token_logprobs


def tokenize(fleet, text):
    return fleet.post("/tokenize", {"prompt": text}).raise_for_status().json()["tokens"]
