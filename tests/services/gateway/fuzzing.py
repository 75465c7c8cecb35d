"""A valid body for every route, and seeded damage to it."""

import copy
import json

HI = [{"role": "user", "content": "Hi"}]
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}},
}

ODD_VALUES = [
    None, True, 0, -1, 2**31, 2**64, -(10**30), 1e308, 0.5, "", " ", "\x00", "<think>", "function",
    "x" * 2000, [], [None], [[]], [1], ["a"], [{}], {}, {"type": "text"}, {"": {}}, {"$ref": "#"},
]  # fmt: skip
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}}
SHARED = {
    "model": "m",
    "stream": True,
    "seed": 1,
    "stop": ["x"],
    "logit_bias": {"5": 1},
    "stream_options": {"include_usage": True},
    "n": 1,
    "temperature": 1,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "stop_token_ids": [9],
    "cache_salt": "s",
    "bad_words": ["a b"],
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [1]}, "maxItems": 2}}}
RESULTS = [
    {"type": "document", "title": "a", "source": {"type": "text", "data": "7"}, "citations": {}},
    {"type": "search_result", "source": "b", "content": [{"type": "tool_reference", "tool_name": "f"}]},
]
CUSTOM = {"type": "custom", "custom": {"name": "g", "format": {"type": "text"}}}
SEEDS = {
    "/v1/messages": {
        "system": [{"type": "text", "text": "Help."}],
        "messages": [
            *HI,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"n": 1}},
                    {"type": "web_search_tool_result", "content": [{"type": "web_search_result"}]},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": RESULTS}]},
            {"role": "system", "content": "Hurry.", "output_config": {"effort": "low"}},
        ],
        "tools": [{"name": "f", "input_schema": TOOL["function"]["parameters"], "strict": True}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "max_tokens": 5,
        "stop_sequences": ["x"],
    },
    "/v1/completions": SHARED | {
        "prompt": [[5, 6], "a"], "echo": True, "n": 2, "max_tokens": 4, "logprobs": 1,
    },
    "/v1/chat/completions": SHARED | {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "content": "7", "tool_call_id": "1"},
        ],
        "max_completion_tokens": 8, "logprobs": True, "top_logprobs": 1,
        "tools": [TOOL, CUSTOM], "chat_template_kwargs": {"enable_thinking": False},
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CUSTOM]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "/v1/responses": SHARED | {
        "input": [
            {"role": "user", "content": "a"},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "b"}]},
            {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "1"},
            {"type": "function_call_output", "output": [{"type": "input_image"}], "call_id": "1"},
            {"type": "web_search_call", "action": {"query": "c"}, "results": [{"type": "image"}]},
            {"type": "tool_search_output", "tools": [{"type": "custom", "name": "g"}]},
        ],
        "max_output_tokens": 8, "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "f"}, "text": {"format": {"type": "json_object"}},
    },
    "/v1/messages/count_tokens": {"messages": HI, "system": "Help."},
    "/tokenize": {"messages": HI, "tools": [TOOL], "add_special_tokens": True},
    "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": {"max_tokens": 4, "logprobs": 1}},
    "/detokenize": {"tokens": [5, 6]},
}  # fmt: skip


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(body, draw):
    body = copy.deepcopy(body)
    parent, key = draw.choice(list(places(body)))
    if draw.random() < 0.15:
        del parent[key]
    else:
        parent[key] = draw.choice(ODD_VALUES)
    data = bytearray(json.dumps(body).encode())
    if draw.random() < 0.15:
        data[draw.randrange(len(data))] = draw.randrange(256)
    return bytes(data)
