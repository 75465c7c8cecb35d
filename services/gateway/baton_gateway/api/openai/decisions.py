"""The `/v1/decisions` route: questions about one input, each answered by its labels' probabilities.

Each question is a prompt that begins with the input, so the prefix cache computes the input once, and no
answer depends on the other questions.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta
from msgspec.json import encode

from baton_gateway.api.body import convert
from baton_gateway.api.choices import Choices
from baton_gateway.api.content import Content, ContentPart, Media, text_of
from baton_gateway.api.conversation import Conversation
from baton_gateway.api.fingerprints import date_of
from baton_gateway.api.messages import Message
from baton_gateway.api.openai.decision_labels import Label, letter_labels, own_labels, probabilities
from baton_gateway.api.openai.responses_input import Item, as_messages
from baton_gateway.api.prompts import empty_prompt_error, locate_images
from baton_gateway.api.reply import Reply
from baton_gateway.api.sampling import RequestContext, SamplingBody, plan_generation
from baton_gateway.api.token_filters import allowed_mask
from baton_gateway.api.transcript import Transcript
from baton_gateway.errors import invalid
from baton_gateway.images.collector import ImageCollector
from baton_gateway.images.pictures import Picture
from baton_gateway.limits import MAX_MESSAGES
from baton_gateway.model import ServedModel
from baton_wire.messages import Sampling

_MAX_QUESTIONS = 400
_MAX_OPTIONS = 255
_MAX_TOKENS = 2**22  # of all the questions' prompts, each of which repeats the input
_MAX_PIXEL_BYTES = 2**27  # likewise
# Nothing is sampled, so of the fields that the generating routes share, only these apply.
_SHARED_FIELDS = ("model", "cache_salt", "priority", "system_fingerprint")
# Without this, small models lean further toward the first option, and large ones begin with a sentence.
_REPLY_OPENING = "The best option is"


class Option(msgspec.Struct):
    value: str | bool
    description: str | None = None


class Level(msgspec.Struct):
    label: str
    description: str | None = None


class Question(msgspec.Struct):
    type: Literal["predicate", "choice", "score"]
    instructions: str | list[Any]
    name: str | None = None
    choices: Annotated[list[Option], Meta(min_length=2, max_length=_MAX_OPTIONS)] | None = None
    levels: Annotated[list[Level], Meta(min_length=2, max_length=_MAX_OPTIONS)] | None = None


class _AllOrNothing(Media):
    """Refuses any part that the model cannot read, since a decision on the rest would look as sure."""

    def in_place_of(self, part: ContentPart, param: str) -> str:
        return Media(self.images, may_omit=False).in_place_of(part, param)


class DecisionsBody(SamplingBody, kw_only=True):
    ALIASES: ClassVar[Mapping[str, str]] = {}

    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)]
    questions: Annotated[list[Question], Meta(min_length=1, max_length=_MAX_QUESTIONS)]

    def messages(self, images: ImageCollector | None) -> list[Message]:
        if isinstance(self.input, str):
            return [Message("user", f'Input:\n"""\n{self.input}\n"""' if self.input.strip() else "")]
        given = [item | {"content": _with_json_as_text(item.get("content"))} for item in self.input]
        return as_messages(convert(given, list[Item], "input"), _AllOrNothing(images))

    def find_images(self, images: ImageCollector) -> None:
        self.messages(images)

    @property
    def output_limit(self) -> int:
        return 1

    @property
    def needs_grammar(self) -> bool:
        return True  # it has none, but even a small body makes many prompts, too slowly for the event loop


def _with_json_as_text(content: Any) -> Any:
    def as_text(part: Any) -> Any:
        is_json = isinstance(part, dict) and "data" in part and part.get("type", "input_json") == "input_json"
        return {"type": "input_text", "text": encode(part["data"]).decode()} if is_json else part

    return list(map(as_text, content)) if isinstance(content, list) else content


def _input_messages(body: DecisionsBody, model: ServedModel) -> list[Message]:
    messages = body.messages(Media.for_model(model.vision).images)
    if all(not each.tool_calls and model.tokenizer.is_blank(str(each.content or "")) for each in messages):
        raise empty_prompt_error("input")
    return messages


def _options(question: Question, param: str) -> list[tuple[str, str | None]]:
    """Return the text and the description of each possible answer."""
    for kind, field in (("choice", "choices"), ("score", "levels")):
        if (question.type == kind) != (getattr(question, field) is not None):
            problem = "is required" if question.type == kind else f"is only for a question of type {kind}"
            raise invalid(f"{param}.{field}", f"{param}.{field} {problem}.")
    if question.levels:
        return [(level.label, level.description) for level in question.levels]
    if not question.choices:
        return [("yes", None), ("no", None)]
    values = [choice.value for choice in question.choices]
    if len(set(values)) < len(values):
        raise invalid(f"{param}.choices", f"Two of {param}.choices have the same value.")
    # A string and a boolean with the same text are different choices, so JSON's quotes must show.
    is_mixed = len(set(map(type, values))) > 1
    texts = [each if isinstance(each, str) and not is_mixed else encode(each).decode() for each in values]
    return list(zip(texts, (choice.description for choice in question.choices), strict=True))


def _worded(question: Question, model: ServedModel, param: str) -> tuple[str, list[Label]]:
    """Return a question as the model reads it, and the label of each possible answer."""
    where, options = f"{param}.instructions", _options(question, param)
    instructions = text_of(
        convert(_with_json_as_text(question.instructions), Content, where), where, Media(may_omit=False)
    )
    if not instructions.strip():
        raise empty_prompt_error(where)
    own = own_labels(model.tokenizer, [text for text, _ in options])
    labels = own or letter_labels(model.tokenizer)[: len(options)]
    if len(labels) < len(options):
        message = f"{param} has {len(options)} options, but this model's tokenizer can label {len(labels)}."
        raise invalid(param, f"{message} Divide them among several questions.")
    if own and question.type == "predicate":
        return f"Question about the input: {instructions}\nAnswer yes if that is true, and no if not.", labels
    lines = [
        ("- " if own else f"{label.text}. ") + (f"{text}: {description}" if description else text)
        for label, (text, description) in zip(labels, options, strict=True)
    ]
    heading = "Options, from the lowest to the highest:" if question.type == "score" else "Options:"
    request = f"Answer with the {'name' if own else 'letter'} of the best option."
    return "\n".join([f"Question about the input: {instructions}", heading, *lines, request]), labels


def _prompt(conversation: Conversation, question: str, model: ServedModel) -> tuple[str, list[Picture]]:
    """Render the input and one question, up to where the model's answer begins. Return its images too."""
    *earlier, last = conversation.messages
    if last.role == "user":  # many templates refuse two user messages in a row
        messages = [*earlier, msgspec.structs.replace(last, content=f"{last.content}\n\n{question}")]
    else:
        messages = [*earlier, last, Message("user", question)]
    turn = dataclasses.replace(conversation, messages=messages).next_turn(model)
    text, reasoning = turn.text, model.reasoning
    if reasoning and reasoning.state_after(text) == "open":
        text += "\n" + reasoning.closing + (reasoning.after or "\n\n")
    return text + (reasoning.before_answer if reasoning else ""), turn.pictures


def _check_size(num_questions: int, num_tokens: int, pictures: list[Picture]) -> None:
    num_bytes = sum(each.layout.num_bytes for each in pictures)
    most = max(1, min(_MAX_TOKENS // num_tokens, _MAX_PIXEL_BYTES // max(1, num_bytes)))
    if num_questions > most:
        raise invalid("questions", f"An input of this size takes {most:,} questions at a time. Ask fewer.")


def prepare_decision(body: DecisionsBody, context: RequestContext) -> "DecisionReply":
    model, neutral = context.model, SamplingBody()
    for name in SamplingBody.__struct_fields__:
        if name not in _SHARED_FIELDS and getattr(body, name) != getattr(neutral, name):
            message = f"Baton does not support {name} on this route, which samples nothing. Leave it out."
            raise invalid(name, message, "unsupported_parameter")
    conversation = Conversation(
        messages=_input_messages(body, model),
        pictures=context.pictures,
        variables=dict.fromkeys(model.template.thinking_switches, False),
        messages_param="input",
    )
    if conversation.depends_on_date(model):
        date = date_of(body.system_fingerprint) or model.template.now()
        conversation = dataclasses.replace(conversation, date=date)
    prompts, labels = [], []
    for index, question in enumerate(body.questions):
        wording, question_labels = _worded(question, model, f"questions[{index}]")
        text, pictures = _prompt(conversation, wording, model)
        text += "" if question.type == "predicate" else _REPLY_OPENING
        prompts.append(context.encode_prompt(text, body, "input", add_special_tokens=False))
        labels.append(question_labels)
        _check_size(len(body.questions), len(prompts[0]), pictures)
    tokens = {token for own in labels for label in own for token in label.tokens}
    images = locate_images(pictures, prompts[0], model.vision, "input")  # which precede every question
    generation = plan_generation(body, context, prompts, "input", None, None, None, images)
    # With the other tokens ruled out, the likeliest ones are the labels', and their logits are untouched.
    allowed = allowed_mask(tokens, set(), context.capacity.vocab_size)
    generation.sampling = Sampling(allowed=allowed, logprobs=len(tokens), logprobs_mode="processed_logits")
    choices = Choices(generation, model, body, starts_text=True)
    return DecisionReply(body, model, choices, conversation.date, labels)


def _answer(question: Question, shares: list[float]) -> dict[str, Any]:
    answer: dict[str, Any] = {"type": question.type, "name": question.name}
    if question.type == "predicate":
        return answer | {"probability": shares[0]}
    listed: list[dict[str, Any]]
    if question.choices:
        answer["choice"] = question.choices[shares.index(max(shares))].value
        listed = [{"value": choice.value} for choice in question.choices]
    else:
        answer["score"] = math.fsum(index * share for index, share in enumerate(shares))
        listed = [{"value": index, "label": level.label} for index, level in enumerate(question.levels or ())]
    return answer | {
        "confidence": max(0.0, (len(shares) * max(shares) - 1) / (len(shares) - 1)),  # 0 if all are equal
        "probabilities": [each | {"probability": share} for each, share in zip(listed, shares, strict=True)],
    }


class DecisionReply(Reply):
    LOGPROB_BYTES = 100

    __slots__ = ("_labels", "_questions")

    def __init__(
        self,
        body: DecisionsBody,
        model: ServedModel,
        choices: Choices,
        date: str | None,
        labels: list[list[Label]],
    ):
        super().__init__(body, model, choices, date)
        self._questions = body.questions
        self._labels = labels

    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        answers = []
        for question, labels, (delta,) in zip(self._questions, self._labels, transcript, strict=True):
            assert delta.token
            answers.append(_answer(question, probabilities(labels, dict(delta.token.top))))
        num_tokens = self.generation.num_prompt_tokens
        usage = {
            "input_tokens": num_tokens,
            "input_tokens_details": {
                "cached_tokens": self.generation.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": num_tokens,
        }
        identity = {name: value for name, value in self._identity().items() if name != "seed"}
        yield encode(identity | {"answers": answers, "usage": usage})
