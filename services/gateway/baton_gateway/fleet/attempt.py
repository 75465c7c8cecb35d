"""An attempt: one run of a sequence on one decode worker, with the prefill work that is done for it."""

from baton_gateway.fleet.generation import SequenceState
from baton_gateway.fleet.routing import prefix_keys
from baton_gateway.fleet.worker import RemoteWorker, choose_worker
from baton_wire.images import PromptImage
from baton_wire.messages import Abandon, Cancel, Nearing, Need, Phase, Prefill, Warm


class RemoteAttempt:
    __slots__ = ("_trace", "_transfers", "_warmed", "decode", "generation", "id", "sequence")

    def __init__(self, attempt_id: str, sequence: SequenceState, decode: RemoteWorker):
        self.id = attempt_id
        self.sequence = sequence
        self.generation = sequence.generation
        self.decode = decode
        self._transfers: dict[str, RemoteWorker] = {}  # the prefill worker of each transfer in progress
        self._warmed: RemoteWorker | None = None  # the prefill worker that got this attempt's `Warm`
        self._trace = self.generation.trace
        decode.assigned.add(self.id)
        if self._trace:
            self._trace.start_attempt(self.id, sequence.index, decode.address)

    def start_transfer(self, need: Need, prefill_workers: list[RemoteWorker]) -> RemoteWorker | None:
        """Ask a prefill worker for the KV that decode needs. Returns None if decode has to compute it.

        A worker with another fingerprint is asked if there is no other, because the verdict is decode's.
        """
        tokens = self.sequence.tokens[: need.end]
        foreign = [worker for worker in prefill_workers if worker.fingerprint != self.decode.fingerprint]
        matching = self._compatible(prefill_workers) or foreign
        candidates = [worker for worker in matching if worker.can_reach(self.decode)]
        if not candidates or len(tokens) < need.end:
            self.decode.send(Abandon(self.id, need.transfer))
            return None
        prefill = self._warmed if self._warmed in candidates else self._choose(candidates, tokens)
        self._transfers[need.transfer] = prefill
        prefill.assigned.add(need.transfer)
        if self._trace:
            self._trace.start_transfer(need.transfer, self.id, need.end - need.start, prefill.address)
        message = Prefill(
            request=self.generation.request_id,
            attempt=self.id,
            transfer=need.transfer,
            tokens=tokens,
            start=need.start,
            regime=need.regime,
            salt=self.generation.cache_key.salt,
            address=str(self.decode.address),
            fingerprint=self.generation.fingerprint or "",
            scheduling=self.generation.scheduling,
            adapter=self.generation.cache_key.adapter,
            images=self._images_in(tokens),
        )
        prefill.send(message)
        return prefill

    def warm(self, nearing: Nearing, prefill_workers: list[RemoteWorker]) -> None:
        """Have a prefill worker compute, ahead of time, the KV that the next regime will need."""
        generation, key = self.generation, self.generation.cache_key
        tokens = self.sequence.tokens[: nearing.end]
        if self._warmed is None and (compatible := self._compatible(prefill_workers)):
            self._warmed = self._choose(compatible, tokens)
        if self._warmed:
            version = generation.fingerprint or "", key.adapter
            images = self._images_in(tokens)
            self._warmed.send(
                Warm(generation.request_id, self.id, tokens, nearing.regime, key.salt, *version, images)
            )

    def end_transfer(self, transfer: str, error: str | None = None) -> RemoteWorker | None:
        prefill = self._transfers.pop(transfer, None)
        if self._trace:
            self._trace.end_work(transfer, error)
        if prefill:
            prefill.assigned.discard(transfer)
            self.sequence.stopwatch.enter("queue")
        return prefill

    def enter_phase(self, phase: Phase, sender: RemoteWorker) -> None:
        """Record a phase that a worker reports, unless it is a prefill worker whose transfer has ended."""
        if sender is self.decode or sender in self._transfers.values():
            self.sequence.stopwatch.enter(phase)

    def relay_abandon(self, abandon: Abandon, sender: RemoteWorker) -> None:
        if prefill := self.end_transfer(abandon.transfer, abandon.reason):
            (prefill if sender is self.decode else self.decode).send(abandon)

    def abandon_prefill(self, lost: RemoteWorker, reason: str) -> None:
        if self._warmed is lost:
            self._warmed = None
        for transfer in [transfer for transfer, prefill in self._transfers.items() if prefill is lost]:
            self.relay_abandon(Abandon(self.id, transfer, reason), lost)

    def end(self, *, cancel: bool, error: str | None = None) -> None:
        """Release the attempt's workers. Pass `cancel` if decode may still be running it."""
        self.sequence.attempt_id = None
        self.sequence.stopwatch.enter("queue")
        self.decode.assigned.discard(self.id)
        prefills = {self._warmed, *(self.end_transfer(transfer) for transfer in list(self._transfers))}
        for worker in (self.decode if cancel else None, *prefills):
            if worker:
                worker.send(Cancel(self.id))
        if self._trace:
            self._trace.end_work(self.id, error)

    def _images_in(self, tokens: list[int]) -> tuple[PromptImage, ...]:
        return tuple(placed for placed in self.generation.images if placed.start < len(tokens))

    def _choose(self, candidates: list[RemoteWorker], tokens: list[int]) -> RemoteWorker:
        generation = self.generation
        keys = prefix_keys(tokens, generation.cache_key, generation.images) if len(candidates) > 1 else []
        return choose_worker(candidates, keys)

    def _compatible(self, prefill_workers: list[RemoteWorker]) -> list[RemoteWorker]:
        fingerprint, adapter = self.generation.fingerprint, self.generation.cache_key.adapter
        return [worker for worker in prefill_workers if worker.can_run(fingerprint, adapter)]
