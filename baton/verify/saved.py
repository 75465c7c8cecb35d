"""`--save` and `--against`: writes one server's answers to a file, and checks another server against them.

The file holds its requests too, so any later release checks it with the same ones.
"""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec

from baton.verify.checks import FILLER, Outcome
from baton.verify.completion import ReportedToken, logprob_difference, text_difference
from baton.verify.target import Target
from baton_config.model_files import read_object
from baton_config.settings import StartupError

log = logging.getLogger(__name__)

_VERSION = 1
_PROMPTS = {
    "prose": "The old ferry left the harbor at seven, and",
    "code": "def merge_sorted(left, right):\n",
    "unicode": "Привет! 你好，世界。 Ça coûte 3,50 € —",  # noqa: RUF001
    "long": f"{''.join(FILLER * 5)}\nThe next morning,",
}


@dataclass(frozen=True)
class SavedRequest:
    prompt: str
    max_tokens: int = 48
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 1


@dataclass(frozen=True)
class SavedAnswer:
    request: SavedRequest
    fingerprint: str | None
    tokens: list[ReportedToken]


@dataclass(frozen=True)
class AnswerFile:
    version: int
    model: str
    answers: dict[str, SavedAnswer]


def _ask(target: Target, name: str, request: SavedRequest) -> SavedAnswer:
    log.info("Asking for %s", name)
    answer = target.complete(**asdict(request))
    return SavedAnswer(request, answer.fingerprint, list(answer.tokens))


def save(target: Target, path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise StartupError(f"Cannot write {path}: give a file in a folder that exists.")
    requests = {}
    for name, prompt in _PROMPTS.items():
        requests[f"{name}-greedy"] = greedy = SavedRequest(prompt)
        requests[f"{name}-sampled"] = replace(greedy, temperature=0.8, top_p=0.95)
    answers = {name: _ask(target, name, request) for name, request in requests.items()}
    try:
        path.write_text(json.dumps(asdict(AnswerFile(_VERSION, target.model, answers)), indent=1) + "\n")
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Saved {len(answers)} answers of {target.model} to {path}.")


def _read(path: Path) -> AnswerFile:
    if not path.exists():
        raise StartupError(f"There is no file {path}. `baton verify URL --save FILE` writes one.")
    values = read_object(path)
    if isinstance(version := values.get("version"), int) and version > _VERSION:
        raise StartupError(f"{path} has version {version}, from a later Baton. This one reads {_VERSION}.")
    try:
        saved = msgspec.convert(values, AnswerFile)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not a file that `baton verify --save` wrote: {error}.") from None
    if not saved.answers:
        raise StartupError(f"{path} holds no answers.")
    return saved


def compare(target: Target, path: Path) -> Iterator[tuple[str, Outcome]]:
    for name, saved in _read(path).answers.items():
        yield name, _outcome(saved, _ask(target, name, saved.request))


def _outcome(saved: SavedAnswer, got: SavedAnswer) -> Outcome:
    if got.tokens == saved.tokens:
        return Outcome("passed", f"{len(got.tokens)} tokens are as saved")
    cause = "under one fingerprint"
    if got.fingerprint != saved.fingerprint:
        cause = f"and the fingerprint is {got.fingerprint}, not {saved.fingerprint}"
    divergence = text_difference(saved.tokens, got.tokens)
    if difference := logprob_difference(saved.tokens, got.tokens):
        also = f", and the text from token #{divergence.index}" if divergence else ""
        return Outcome("FAILED", f"log-probabilities differ{also}, {cause}", difference)
    if divergence:
        return Outcome("FAILED", f"the text differs, {cause}", divergence)
    index = next(index for index, token in enumerate(saved.tokens) if token != got.tokens[index])
    return Outcome("FAILED", f"the alternatives to token #{index} differ, {cause}")
