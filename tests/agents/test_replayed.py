"""Claude Code's and OpenCode's requests, replayed with the recipes' settings. Neither program runs here.

OpenCode's shapes follow its source and that of @ai-sdk/openai-compatible. Claude Code's follow Anthropic's
package and the requests that its users have published.
"""

import re
import secrets

import anthropic
import openai
import pytest

from tests.agents import recipes, turns
from tests.agents.scripted_model import AFTER_SUMMARY, CONTEXT, PASSWORD, SUMMARY, TASK

INSTRUCTIONS = "".join(f"Rule {number}: work carefully.\n" for number in range(60))
PNG = "iVBORw0KGgo="
COMPACT = "Write a summary of the conversation."
SCHEMAS = {
    name: {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {argument: {"type": "string"} for argument in arguments},
        "required": arguments,
        "additionalProperties": False,
    }
    for name, arguments in {"exec_command": ["cmd"], "get_goal": [], "view_image": ["path"]}.items()
}


def text(words):
    return {"type": "text", "text": words}


class ClaudeCode:
    PATH = "/v1/messages"

    def __init__(self):
        self.settings = recipes.CLAUDE_CODE
        url, token = self.settings["ANTHROPIC_BASE_URL"], self.settings["ANTHROPIC_AUTH_TOKEN"]
        self.client = anthropic.Anthropic(base_url=url, auth_token=token, max_retries=0)

    def ask(self, messages):
        """Return the turn, the reply's text, and the messages that follow once its calls have run."""
        billing = f"x-anthropic-billing-header: cc_version=2.1.97.abc; cch={secrets.token_hex(3)};"
        request = {
            "model": self.settings["ANTHROPIC_MODEL"],
            "max_tokens": 32_000,
            "system": [text(billing), text(INSTRUCTIONS) | {"cache_control": {"type": "ephemeral"}}],
            "messages": messages,
            "tools": [
                {"name": name, "description": name, "input_schema": each} for name, each in SCHEMAS.items()
            ],
            "metadata": {"user_id": secrets.token_hex(8)},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        with self.client.beta.messages.stream(**request, betas=["context-management-2025-06-27"]) as stream:
            reply = stream.get_final_message()
        cached, words = reply.usage.cache_read_input_tokens, reply.content[0].text
        calls = [block.to_dict() for block in reply.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": call["id"], "content": self._run(call["name"])}
            for call in calls
        ]
        following = [
            {"role": "assistant", "content": [text(words), *calls]},
            {"role": "user", "content": results},
        ]
        return turns.Turn(request, reply.usage.input_tokens + cached, cached), words, following

    @staticmethod
    def _run(name):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        loaded = [{"type": "tool_reference", "tool_name": "get_goal"}]
        return {"view_image": [image], "get_goal": loaded, "exec_command": PASSWORD}[name]


class OpenCode:
    PATH = "/v1/chat/completions"

    def __init__(self):
        name, self.model = recipes.OPENCODE["model"].split("/", 1)
        provider = recipes.OPENCODE["provider"][name]
        assert (
            self.model in provider["models"] and recipes.OPENCODE["small_model"] == recipes.OPENCODE["model"]
        )
        self.client = openai.OpenAI(base_url=provider["options"]["baseURL"], api_key="none", max_retries=0)

    def ask(self, messages):
        functions = [
            {"name": name, "description": name, "parameters": each} for name, each in SCHEMAS.items()
        ]
        request = {
            "model": self.model,
            "max_tokens": 32_000,
            "messages": [{"role": "system", "content": INSTRUCTIONS}, *messages],
            "stream_options": {"include_usage": True},
        }
        if messages[-1]["content"] != COMPACT:
            request |= {
                "tools": [{"type": "function", "function": each} for each in functions],
                "tool_choice": "auto",
            }
        with self.client.chat.completions.stream(**request) as stream:
            reply = stream.get_final_completion()
        message = reply.choices[0].message
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": call.function.arguments},
            }
            for call in message.tool_calls or ()
        ]
        following = [{"role": "assistant", "content": message.content, "tool_calls": calls}]
        for call in calls:
            name = call["function"]["name"]
            result = {"view_image": "Image read", "get_goal": "No goal", "exec_command": PASSWORD}[name]
            following.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            if name == "view_image":  # a tool's images follow in a message of the user's
                image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
                following.append({"role": "user", "content": [text("Attached:"), image]})
        cached = reply.usage.prompt_tokens_details.cached_tokens
        return turns.Turn(request, reply.usage.prompt_tokens, cached), message.content, following


def run_with_compaction(agent):
    """Three turns with calls, a compaction, and the turn after it."""
    messages, run, replies = [{"role": "user", "content": TASK}], [], []
    for number in range(5):
        turn, words, following = agent.ask(
            [*messages, {"role": "user", "content": COMPACT}] if number == 3 else messages
        )
        messages = [{"role": "user", "content": words}] if number == 3 else messages + following
        run.append(turn)
        replies.append((words, following))
    return run, replies


@pytest.mark.parametrize("kind", [ClaudeCode, OpenCode])
def test_a_run_computes_only_new_tokens_across_a_compaction_and_repeats(baton, checkpoint, kind):
    baton.http.post("/reset_prefix_cache").raise_for_status()
    run, replies = run_with_compaction(kind())
    assert [words for words, _ in replies[2:]] == ["I cannot see it.", SUMMARY, AFTER_SUMMARY]
    prompts = turns.prompts_of(run, kind.PATH, checkpoint)
    turns.assert_only_new_tokens_were_computed(run, prompts)
    for earlier, later in ((0, 1), (1, 2)):  # all but the cue is repeated
        assert turns.num_shared(prompts[earlier], prompts[later]) == len(prompts[earlier]) - 1
    assert run[0].num_cached_tokens == 0 and all(turn.num_cached_tokens > 500 for turn in run[1:])
    assert run_with_compaction(kind())[1] == replies


@pytest.mark.parametrize(
    ("kind", "error"), [(ClaudeCode, anthropic.BadRequestError), (OpenCode, openai.BadRequestError)]
)
def test_an_overflow_has_the_words_that_make_the_agent_compact(baton, kind, error):
    with pytest.raises(error) as raised:
        kind().ask([{"role": "user", "content": "word " * CONTEXT}])
    size, limit = re.search(r"prompt is too long\D*(\d+) tokens > (\d+)", raised.value.message).groups()
    assert int(size) > int(limit) == CONTEXT - 1


def test_anthropics_client_lists_every_model_that_the_recipe_names(baton):
    agent = ClaudeCode()
    (card,) = agent.client.models.list()
    anthropic.types.ModelInfo.model_validate(card.to_dict())
    assert {value for name, value in agent.settings.items() if name.endswith("_MODEL")} == {card.id}
    assert card.max_input_tokens == CONTEXT - 1
