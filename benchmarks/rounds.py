"""Run a plan in alternating rounds, so that a machine whose speed drifts favours nobody."""

import contextlib
import secrets
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks import client
from benchmarks.client import BenchmarkError
from benchmarks.limit import Roofline
from benchmarks.measures import COLD_WORKLOAD, DRAFT_COUNTERS, WITH_ADAPTERS
from benchmarks.results import BenchmarkResults, Run
from benchmarks.servers import Recipe, Server
from benchmarks.testbed.checkpoints import write_adapter
from benchmarks.workloads import ADAPTERS, Workload

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Rounds:
    def __init__(self, results: BenchmarkResults, folder: Path, out: Path, draft: str) -> None:
        self._placeholders = {"draft": draft, "scratch": out / "kv", "adapters": out / "adapters"}
        self._results = results
        self._folder = folder
        self._out = out
        self._roofline = Roofline(out)
        self._servers: dict[tuple[str, ...], Server] = {}
        self._awake: Server | None = None

    def run(self, plan: Sequence[tuple[Recipe, str]], rounds: int) -> None:
        warm = [(recipe, name) for recipe, name in plan if name != COLD_WORKLOAD]
        if any(recipe == WITH_ADAPTERS for recipe, _ in plan):
            for seed, name in enumerate(ADAPTERS):
                write_adapter(self._out / "adapters" / name, self._folder, seed, 16, _PROJECTIONS)
        self._results.limits.append(self._roofline.measure())
        for recipe in (recipe for recipe, name in plan if name == COLD_WORKLOAD):
            with contextlib.closing(self._start(recipe, self._results.workloads[COLD_WORKLOAD])) as server:
                server.wait_ready()  # once untimed, to fill the caches on disk
            for number in range(rounds):
                self._record(Run(recipe.name, COLD_WORKLOAD, number, self._cold_run(recipe, number)))
        try:
            for number in range(rounds if warm else 0):
                for recipe, name in reversed(warm) if number % 2 else warm:
                    self._record(Run(recipe.name, name, number, self._warm_run(recipe, name, number)))
                self._pause()
                self._results.limits.append(self._roofline.measure())
        finally:
            for server in self._servers.values():
                server.close()
            shutil.rmtree(self._out / "kv", ignore_errors=True)  # or the next run would find its prompts
            self._results.save(self._out / "results.json")

    def _record(self, run: Run) -> None:
        self._results.runs.append(run)
        self._results.save(self._out / "results.json")
        shown = "  ".join(f"{name} {value:,.1f}" for name, value in run.figures.items())
        print(f"round {run.round + 1}  {run.workload}  {run.server}:  {shown}", file=sys.stderr)

    def _start(self, recipe: Recipe, workload: Workload) -> Server:
        command = recipe.fill(self._results.model, self._folder, workload, **self._placeholders)
        self._results.commands[f"{recipe.name}, {workload.name}"] = shlex.join(command)
        return Server(recipe, command, self._out)

    def _pause(self) -> None:
        """Suspend the running server with a signal: an idle one may spin, and a restart takes minutes."""
        if self._awake is not None:
            self._awake.pause()
            self._awake = None

    def _wake(self, recipe: Recipe, workload: Workload) -> Server:
        key = (recipe.name, *recipe.fill(self._results.model, self._folder, workload, **self._placeholders))
        if key not in self._servers:
            self._pause()
            print(f"starting {recipe.name}", file=sys.stderr)
            self._servers[key] = self._start(recipe, workload)
            self._servers[key].wait_ready()
        elif self._servers[key] is not self._awake:
            self._pause()
            self._servers[key].resume()
        self._awake = self._servers[key]
        return self._awake

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # only now: its pages would count as shared in a server's PSS

        return AutoTokenizer.from_pretrained(self._folder)

    def _chat_prompt(self, text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        return list(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    def _send(self, server: Server, workload: Workload, seed: str) -> dict[str, float]:
        bodies = workload.bodies(server.model, self._results.cost.vocabulary, seed, self._chat_prompt)
        try:
            return client.figures(client.drive(server.remote.url, bodies, workload.streams))
        except BenchmarkError as error:
            raise BenchmarkError(f"{server.recipe.name} on {workload.name}: {error}") from None

    def _warm_run(self, recipe: Recipe, name: str, number: int) -> dict[str, float]:
        workload = self._results.workloads[name]
        server = self._wake(recipe, workload)
        self._send(server, replace(workload, streams=min(workload.streams, 4)).shrunk(), secrets.token_hex())
        counted = server.counters() if recipe.is_baton else Counter()
        before = server.gateway_seconds()
        figures = self._send(server, workload, str(number))
        if recipe.is_baton:
            seconds = server.gateway_seconds() - before
            figures["gateway_us_per_token"] = 1e6 * seconds / (workload.requests * workload.output)
            counted = server.counters() - counted
            figures |= {name: counted[name] for name in DRAFT_COUNTERS if counted["drafted_tokens"]}
            status = server.remote.call("/status")
            if status["transfers"]["recomputed"] or status["resumed"]:
                raise BenchmarkError(f"{recipe.name} did work twice, so its figures mean little: {status}")
        return figures

    def _cold_run(self, recipe: Recipe, number: int) -> dict[str, float]:
        wave = self._results.workloads[COLD_WORKLOAD]
        began = time.perf_counter()
        with contextlib.closing(self._start(recipe, wave)) as server:
            server.wait_ready()
            greeting = [{"role": "user", "content": "Hello!"}]
            server.remote.call(
                "/v1/chat/completions", {"model": server.model, "messages": greeting, "max_tokens": 8}
            )
            seconds = time.perf_counter() - began
            figures = self._send(server, wave, str(number))
            return {**figures, "start_seconds": seconds, "memory_bytes": server.memory()}
