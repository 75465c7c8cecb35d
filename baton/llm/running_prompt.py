"""One prompt while the engine works on it: it takes the worker's tokens, and builds the `RequestOutput`."""

from collections.abc import Callable

from baton.llm.planning import PlannedPrompt
from baton.logprobs import Logprob, PromptLogprobs
from baton.outputs import CompletionOutput, RequestOutput
from baton_gateway.api.choices import Choices, TokenDelta
from baton_gateway.fleet.generation import Generation, SequenceState
from baton_wire.messages import Generate, PromptChoices
from baton_wire.tokens import Token


class RunningPrompt:
    def __init__(self, planned: PlannedPrompt, request_id: str, token_text: Callable[[int], str]) -> None:
        request, has_logprobs = planned.request, planned.sampling.logprobs is not None
        generation = Generation(
            request_id,
            [list(planned.tokens)],
            [planned.max_tokens],
            planned.sampling,
            n=request.n,
            cache_key=planned.cache_key,
            score_prompts=request.body.prompt_logprobs is not None,
        )
        self._planned = planned
        self._token_text = token_text if request.detokenize else lambda _: None
        self._choices = Choices(
            generation, request.context.model, request.body, starts_text=planned.starts_text
        )
        self._pieces: list[list[str]] = [[] for _ in range(request.n)]  # of each choice's text
        self._prompt_logprobs: PromptLogprobs = [None]
        (self._group,) = generation.groups
        self.adapter = request.adapter
        self.sequences = generation.sequences
        self.output = RequestOutput(
            request_id=request_id,
            prompt=planned.text,
            prompt_token_ids=planned.tokens,
            prompt_logprobs=self._prompt_logprobs if generation.score_prompts else None,
            outputs=[
                CompletionOutput(index, "", [], 0.0 if has_logprobs else None, [] if has_logprobs else None)
                for index in range(request.n)
            ],
            num_cached_tokens=0,
            seed=request.body.seed or 0,
            system_fingerprint=planned.fingerprint,
        )

    @property
    def is_finished(self) -> bool:
        return all(sequence.is_done for sequence in self.sequences)

    def start_choices(self) -> Generate | None:
        """Return the message that starts the choices which can start now, if there are any."""
        planned, choices = self._planned, []
        for sequence in self._group.startable_sequences():
            if sequence.next_index < self._group.max_length:
                choices.append(sequence.begin_attempt())
            else:  # the prompt was only to be scored
                sequence.is_done = True
                self.output.outputs[sequence.index].finish_reason = "length"
        if not choices:
            return None
        prompt = PromptChoices(planned.tokens, planned.max_tokens, choices, planned.ordinal, planned.images)
        return Generate(planned.sampling_id, [prompt], planned.sampling, planned.cache_key.salt)

    def take(self, sequence: SequenceState, token: Token) -> None:
        sequence.next_index += 1
        if token.cached_tokens and not sequence.index:
            self.output.num_cached_tokens = token.cached_tokens
        if token.index < len(sequence.prompt):
            self._prompt_logprobs.append(self._logprobs(token))
        for delta in self._choices.read([(sequence, token)], _mark_done):
            output = self.output.outputs[sequence.index]
            if delta.token:
                output.token_ids.append(token.id)
                self._pieces[sequence.index].append(delta.text)
                if output.logprobs is not None:
                    output.logprobs.append(self._logprobs(token))
                    output.cumulative_logprob = (output.cumulative_logprob or 0.0) + (token.logprob or 0.0)
            if delta.finish:
                self._finish(output, delta)

    def close(self) -> None:
        self._choices.close()

    def _finish(self, output: CompletionOutput, last: TokenDelta) -> None:
        request, token = self._planned.request, last.token
        output.text = "".join(self._pieces[output.index]) if request.detokenize else ""
        self._pieces[output.index].clear()
        output.finish_reason, output.stop_reason = last.finish, last.choice.stop_string
        if token and token.finish == "stop" and token.id in request.body.stop_token_ids:
            output.stop_reason = output.stop_reason or token.id

    def _logprobs(self, token: Token) -> dict[int, Logprob]:
        assert token.logprob is not None
        ranked = {token.id: Logprob(token.logprob, token.rank, self._token_text(token.id))}
        for rank, (other, logprob) in enumerate(token.top, 1):
            ranked[other] = Logprob(logprob, rank, self._token_text(other))
        return ranked


def _mark_done(sequence: SequenceState) -> None:
    sequence.is_done = True
