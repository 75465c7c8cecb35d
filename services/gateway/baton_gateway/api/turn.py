"""Prepares the assistant's next turn of a conversation, for the chat, responses and messages routes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from baton_gateway.api.choices import Choices
from baton_gateway.api.conversation import Conversation
from baton_gateway.api.fingerprints import date_of
from baton_gateway.api.prompts import locate_images
from baton_gateway.api.sampling import RequestContext, SamplingBody, plan_generation
from baton_gateway.model import ServedModel
from baton_gateway.parsers.reader import ReplyParser
from baton_wire.metadata import digest


@dataclass(frozen=True)
class PlannedTurn:
    body: SamplingBody
    model: ServedModel
    choices: Choices
    new_parser: Callable[[], ReplyParser]  # each choice needs its own
    date: str | None  # given to the chat template; None if it prints none, or the request or a flag set it
    call_id_key: str

    def call_id(self, choice: int, call: int, prefix: str = "call_") -> str:
        """Derive a tool call's id from the request. A random one would change the prompts of later turns."""
        return prefix + digest([self.call_id_key, choice, call])[:24]


def plan_turn(
    body: SamplingBody,
    context: RequestContext,
    conversation: Conversation,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
) -> PlannedTurn:
    model, param = context.model, conversation.messages_param
    if conversation.forces_call:
        body.refuse_min_tokens("tool_choice")
    if conversation.depends_on_date(model):
        conversation = replace(conversation, date=date_of(body.system_fingerprint) or model.template.now())
    turn = conversation.next_turn(model)
    prompt = context.encode_prompt(turn.text, body, param, add_special_tokens=False)
    logprobs = context.num_top_logprobs(logprobs, "top_logprobs")
    images = locate_images(turn.pictures, prompt, model.vision, param)
    generation = plan_generation(
        body, context, [prompt], param, turn.grammar, logprobs, prompt_logprobs, images=images
    )
    choices = Choices(generation, model, body, starts_text=not turn.is_continuation, markers=model.markers)
    sampling = generation.sampling
    seed = None if sampling.temperature == 0 or sampling.top_k == 1 else sampling.seed
    # The earlier ids keep a conversation's calls apart even if two of its turns have the same prompt.
    call_id_key = digest([turn.text, conversation.past_call_ids, seed])
    return PlannedTurn(body, model, choices, turn.new_parser, conversation.date, call_id_key)
