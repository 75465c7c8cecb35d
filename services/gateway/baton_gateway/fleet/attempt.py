"""One sequence on one decode worker, and the prefill work that is done for it."""

from baton_gateway.fleet.generation import SequenceState
from baton_gateway.fleet.routing import choose, prefix_keys
from baton_gateway.fleet.worker import RemoteWorker
from baton_wire.messages import Abandon, Cancel, Nearing, Need, Phase, Prefill, Warm


class RemoteAttempt:
    def __init__(self, name: str, sequence: SequenceState, decode: RemoteWorker):
        self.id = name
        self.sequence = sequence
        self.decode = decode
        self._transfers: dict[str, RemoteWorker] = {}
        self._warming: RemoteWorker | None = None
        decode.work.add(self.id)

    def start_transfer(self, need: Need, prefill_workers: list[RemoteWorker]) -> RemoteWorker | None:
        """Answer a `Need`. An incompatible worker is asked when there is no other: decode is the judge."""
        generation = self.sequence.generation
        tokens = self.sequence.tokens[: need.end]
        matching = self._compatible(prefill_workers) or prefill_workers
        candidates = [worker for worker in matching if worker.reaches(self.decode)]
        if not candidates or len(tokens) < need.end:
            self.decode.send(Abandon(self.id, need.transfer))
            return None
        prefill = self._warming if self._warming in candidates else self._choose(candidates, tokens)
        self._transfers[need.transfer] = prefill
        prefill.work.add(need.transfer)
        prefill.send(
            Prefill(
                request=generation.request_id,
                attempt=self.id,
                transfer=need.transfer,
                tokens=tokens,
                start=need.start,
                regime=need.regime,
                salt=generation.cache_key.salt,
                address=str(self.decode.address),
                fingerprint=self.decode.fingerprint or "",
            )
        )
        return prefill

    def warm(self, nearing: Nearing, prefill_workers: list[RemoteWorker]) -> None:
        generation = self.sequence.generation
        tokens = self.sequence.tokens[: nearing.end]
        if self._warming is None and (compatible := self._compatible(prefill_workers)):
            self._warming = self._choose(compatible, tokens)
        if self._warming:
            self._warming.send(
                Warm(generation.request_id, self.id, tokens, nearing.regime, generation.cache_key.salt)
            )

    def end_transfer(self, transfer: str) -> RemoteWorker | None:
        prefill = self._transfers.pop(transfer, None)
        if prefill:
            prefill.work.discard(transfer)
            self.sequence.stopwatch.enter("queue")
        return prefill

    def enter(self, phase: Phase, sender: RemoteWorker) -> None:
        """Prefill's word may arrive after decode's verdict, and is then out of date."""
        if sender is self.decode or sender in self._transfers.values():
            self.sequence.stopwatch.enter(phase)

    def relay(self, abandon: Abandon, sender: RemoteWorker) -> None:
        if prefill := self.end_transfer(abandon.transfer):
            (prefill if sender is self.decode else self.decode).send(abandon)

    def lose_prefill(self, lost: RemoteWorker, reason: str) -> None:
        if self._warming is lost:
            self._warming = None
        for transfer in [transfer for transfer, prefill in self._transfers.items() if prefill is lost]:
            self.relay(Abandon(self.id, transfer, reason), lost)

    def end(self, *, cancel: bool) -> None:
        """`cancel` says that decode may still be running it."""
        self.sequence.attempt_id = None
        self.sequence.stopwatch.enter("queue")
        self.decode.work.discard(self.id)
        holders = {self._warming, *(self.end_transfer(transfer) for transfer in list(self._transfers))}
        for worker in (self.decode if cancel else None, *holders):
            if worker:
                worker.send(Cancel(self.id))

    def _choose(self, candidates: list[RemoteWorker], tokens: list[int]) -> RemoteWorker:
        keys = prefix_keys(tokens, self.sequence.generation.cache_key) if len(candidates) > 1 else []
        return choose(candidates, keys)

    def _compatible(self, prefill_workers: list[RemoteWorker]) -> list[RemoteWorker]:
        return [worker for worker in prefill_workers if worker.fingerprint == self.decode.fingerprint]
