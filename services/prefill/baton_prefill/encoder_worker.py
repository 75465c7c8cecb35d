"""The prefill worker of an embedder or a reranker. It answers gateways itself, since there is no KV."""

import logging
import math
from collections import Counter, deque

import numpy as np

from baton_engine.pooling.engine import EncoderEngine
from baton_engine.pooling.spec import EncoderSequence
from baton_prefill.encoder_queue import Batch, EncoderJob, EncoderQueue
from baton_wire.codec import Message
from baton_wire.encoding import ROW_DTYPE, TOKEN_DTYPE, Encode, Encoded, PackedSequence
from baton_wire.messages import Cancel, Failed, FailureCode
from baton_worker.worker import Worker, WorkerHost, WorkerState

logger = logging.getLogger(__name__)


class EncoderWorker(Worker):
    def __init__(self, engine: EncoderEngine, host: WorkerHost) -> None:
        super().__init__("prefill")
        self._engine = engine
        self._host = host
        self._queue = EncoderQueue(engine.limits)
        self._counters: Counter[str] = Counter()
        self._num_steps = 0
        self._num_running = 0

    def receive(self, peer: bytes, message: Message, payload: memoryview) -> None:
        match message:
            case Encode(sequences=[_, *_]):
                self._queue.add(peer, message)
            case Cancel():
                self._queue.jobs.pop(message.attempt, None)

    def drop_requests_of(self, gateway: bytes) -> None:
        for attempt in [attempt for attempt, job in self._queue.jobs.items() if job.gateway == gateway]:
            del self._queue.jobs[attempt]

    def has_requests(self) -> bool:
        return bool(self._queue.jobs)

    def check_timeouts(self) -> None:
        """An encoder has no transfers to check on."""

    def close(self) -> None:
        """An encoder holds nothing that outlives its process."""

    def state(self) -> WorkerState:
        num_unfinished = sum(len(job.order.sequences) - len(job.rows) for job in self._queue.jobs.values())
        return WorkerState(
            fingerprint=self._engine.fingerprint,
            context_limit=self._engine.spec.max_length,
            context_bound="model",
            vocab_size=self._engine.spec.config.vocabulary,
            steps=self._num_steps,
            running=self._num_running,
            waiting=max(0, num_unfinished - self._num_running),
            blocks_in_use=0,
            blocks_total=0,
            counters=dict(self._counters),
            device=self._engine.encoder.device,
            ranks=1,
            unreachable=(),
        )

    def step(self) -> float:
        if self._queue.jobs:
            self._run(self._queue.next_batch())
        return 0 if self._queue.jobs else math.inf

    def _run(self, batch: Batch) -> None:
        """Run a step. If it raises, run each job's part alone, so that only the one at fault fails."""
        try:
            waiting = deque(self._unpack(sequence) for _, sequences in batch for sequence in sequences)
            self._num_running, num_tokens = len(waiting), sum(each.length for each in waiting)
            with self.computing():
                rows = self._engine.step(waiting).astype(ROW_DTYPE, copy=False)
        except Exception as error:
            if len(batch) > 1:
                for part in batch:
                    self._run([part])
            else:
                self._check_device()
                logger.exception("%s: its step failed", batch[0][0].order.attempt)
                self._fail(batch[0][0], "step_failed", f"The model's step failed: {error}")
            return
        finally:
            self._num_running = 0
        self._num_steps += 1
        self._counters["computed_tokens"] += num_tokens
        for job, sequences in batch:
            own, rows = rows[: len(sequences)], rows[len(sequences) :]
            job.rows += [row.tobytes() for row in own]
            if not np.isfinite(own).all():
                self._fail(job, "not_finite", "The model gave a value that is not finite. Check its weights.")
            elif len(job.rows) == len(job.order.sequences):
                self._end(job, Encoded(job.order.attempt, b"".join(job.rows)))

    def _check_device(self) -> None:
        """Run a dummy step. If that raises too, the device is to blame, which ends the worker."""
        with self.computing():
            self._engine.step(deque([self._engine.spec.sequence([0])]))

    def _unpack(self, sequence: PackedSequence) -> EncoderSequence:
        tokens = np.frombuffer(sequence.tokens, TOKEN_DTYPE).tolist()
        fields = tokens, list(sequence.token_types), sequence.prompt_length
        self._engine.spec.check(*fields)  # the kernels trust their ids
        return self._engine.spec.sequence(*fields)

    def _fail(self, job: EncoderJob, code: FailureCode, message: str) -> None:
        self._end(job, Failed(job.order.attempt, code, message))

    def _end(self, job: EncoderJob, answer: Encoded | Failed) -> None:
        if self._queue.jobs.pop(job.order.attempt, None):  # unless it was cancelled during the step
            self._host.send(job.gateway, answer)
