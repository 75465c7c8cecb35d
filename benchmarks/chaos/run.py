"""Sends rounds of requests, injects faults while they run, and compares each answer with its reference."""

import itertools
import random
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.chaos.faults import Faults
from benchmarks.chaos.models import new_rig
from benchmarks.chaos.report import Report
from benchmarks.chaos.workload import PRIORITIES, TENANTS, Case, check_that_features_matter, draw_case, embed
from benchmarks.testbed.answers import Answer
from benchmarks.testbed.clients import Stream
from benchmarks.testbed.fleet import wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.rig import Rig
from benchmarks.testbed.scrape import Scrape

_FAULTS_PER_ROUND = 4
_TEXTS = [random_prompt(length, "embedded") for length in range(1, 100, 4)]
_TEXTS_FOR_BOTH_ENCODERS = 600  # more parts than the gateway gives to one worker at a time


class _Generation(NamedTuple):
    case: Case
    tenant: str
    priority: int
    leave_after: int | None
    stream: Stream


class _Run:
    def __init__(self, rig: Rig, seed: int, num_cases: int) -> None:
        self.report = Report()
        self._rig = rig
        self._rng = random.Random(seed)
        check_that_features_matter(rig)
        self._cases = [draw_case(rig, self._rng, number) for number in range(num_cases)]
        self._vectors = [embed(rig, [text])[0] for text in _TEXTS]
        assert len(set(self._vectors)) == len(_TEXTS)
        self._threads = ThreadPoolExecutor(64)
        self._embeddings: list[tuple[Future[list[str]], list[str]]] = []
        self._faults = Faults(rig, self._rng, self._occupy_encoders)

    def round(self, requests: int, faults: int) -> None:
        """Run requests at once. Faults strike at seeded counts of received tokens, so they may overlap."""
        rng = self._rng
        generations = [self._start_generation() for _ in range(requests)]
        streams = [each.stream for each in generations]
        for moment in sorted(rng.randrange(1, 5 * requests) for _ in range(faults)):
            self._wait(streams, moment)
            for _ in range(2):
                self._start_embedding(rng.randrange(1, 40))
            self.report.faults[self._faults.strike()] += 1
        self._wait(streams, sys.maxsize)
        for read, expected in self._faults.stop():
            self._compare(read, expected)
        while self._embeddings:
            embedding, vectors = self._embeddings.pop()
            self._compare(embedding.result, vectors)
        self._faults.wait_for_recovery()
        failed_over = set(re.findall(r"(\S+): choice \d+ resumes on", self._rig.gateway.log()))
        for generation in generations:
            self._check(generation, generation.stream.request_id in failed_over)
        self._count_overtakings(generations)

    def _start_generation(self) -> _Generation:
        rng = self._rng
        case, tenant, priority = rng.choice(self._cases), rng.choice(TENANTS), rng.choice(PRIORITIES)
        leave_after = rng.randrange(1, 10) if rng.random() < 0.1 else None
        fields = case.fields | {"priority": priority, "cache_salt": "shared"}
        stream = Stream(self._rig, case.prompt, leave_after=leave_after, tenant=tenant, **fields)
        return _Generation(case, tenant, priority, leave_after, stream)

    def _start_embedding(self, num_texts: int) -> Future[list[str]]:
        rng = self._rng
        picks = rng.choices(range(len(_TEXTS)), k=num_texts)
        texts, tenant, priority = (
            [_TEXTS[each] for each in picks],
            rng.choice(TENANTS),
            rng.choice(PRIORITIES),
        )
        embedding = self._threads.submit(embed, self._rig, texts, tenant, priority)
        self._embeddings.append((embedding, [self._vectors[each] for each in picks]))
        self.report.embedding_requests += 1
        self.report.vectors += num_texts
        return embedding

    def _occupy_encoders(self) -> None:
        embedding = self._start_embedding(_TEXTS_FOR_BOTH_ENCODERS)
        wait_until(
            lambda: (
                embedding.done() or Scrape(self._rig).total("baton_requests_in_flight", model_name="embedder")
            ),
            "an embedding to begin",
        )

    def _wait(self, streams: Sequence[Stream], tokens: int) -> None:
        """Wait until the streams have had that many tokens, or until all requests have ended."""

        def reached() -> bool:
            self._faults.thaw_lost_workers()
            have_ended = all(each.ended for each in streams) and all(
                each.done() for each, _ in self._embeddings
            )
            return have_ended or sum(len(each.so_far.tokens) for each in streams) >= tokens

        wait_until(reached, "requests that seem to hang")

    def _check(self, generation: _Generation, has_failed_over: bool) -> None:
        case, tenant, priority, leave_after, stream = generation
        length = leave_after and max(
            leave_after, len(stream.so_far.tokens)
        )  # a chunk may have several tokens
        self._compare(stream.answer, Answer(case.reference.tokens[:length], case.reference.logprobs[:length]))
        features = {*case.features, "+".join(sorted(case.features)) or "plain"}
        self.report.requests += 1
        self.report.cancelled += bool(leave_after)
        self.report.failed_over.update(features if has_failed_over else ())
        self.report.checked.update([*features, f"tenant {tenant}", f"priority {priority}"])
        if "model" in case.fields:
            self.report.checked[f"adapter {case.fields['model']}"] += 1

    def _count_overtakings(self, generations: Sequence[_Generation]) -> None:
        for earlier, later in itertools.combinations(generations, 2):
            are_rivals = earlier.tenant == later.tenant and earlier.priority != later.priority
            if are_rivals and later.stream.first_chunk_time < earlier.stream.first_chunk_time:
                self.report.overtakings[
                    "more urgent" if later.priority < earlier.priority else "less urgent"
                ] += 1

    def _compare(self, read: Callable[[], object], expected: object) -> None:
        try:
            if (answer := read()) != expected:
                self.report.lost.append(f"{answer!s:.500} is not {expected!s:.500}")
        except Exception as failure:
            self.report.lost.append(repr(failure))

    def record_memory(self) -> None:
        rig = self._rig
        services = {
            "gateway": rig.gateway,
            "prefill": rig.prefills[0],
            "decode": rig.decodes[0],
            "encoder": rig.encoders[0],
        }
        self.report.resident_mib[self.report.requests] = {
            name: round(psutil.Process(service.pid).memory_info().rss / 2**20, 1)
            for name, service in services.items()
        }

    def record_totals(self) -> None:
        generator, embedder = self._rig.status()["models"]
        self.report.resumed, self.report.transfers = generator["resumed"], generator["transfers"]
        self.report.resent_embeddings = embedder["resumed"]
        for survivor in (self._rig.prefills[0], self._rig.decodes[0]):
            self.report.counters.update(survivor.heartbeat().counters)


def run(folder: Path, tokenizer: Path, requests: int, faults: int, seed: int = 0) -> Report:
    """Run all rounds. Raises if a request hangs, a service exits, or a KV pool is not empty after a round.

    The models are written under `folder`. `tokenizer` is SmolLM2's folder.
    """
    rounds = max(1, faults // _FAULTS_PER_ROUND)
    with new_rig(folder, tokenizer) as rig:
        chaos = _Run(rig, seed, num_cases=max(1, requests // 4))
        for number in range(rounds):
            chaos.round(len(range(number, requests, rounds)), len(range(number, faults, rounds)))
            if (number + 1) % max(1, rounds // 10) == 0:
                chaos.record_memory()
        chaos.record_totals()
        assert rig.disk.main_thread_calls() == []
    return chaos.report
