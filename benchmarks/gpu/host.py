"""What a GPU's decode worker costs the host, with a stand-in for the card.

The worker, its socket and the runner are the real ones. The stand-in launches nothing, and takes a fixed time
for each step. So the driver's own time for a graph's replay, the sampler's launches and copies is left out.
"""

import argparse
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import zmq
from numpy.typing import NDArray

from baton.serve.ports import free_ports
from baton_config.settings import TransportSettings
from baton_decode.grammar import GrammarCompiler
from baton_decode.settings import DecodeSettings
from baton_decode.worker import DecodeWorker
from baton_engine.engine import Engine
from baton_engine.kv.transfer import TransferPart, checksum
from baton_engine.loaded_model import LoadedModel
from baton_engine.loading import loader
from baton_engine.scheduler.budget import StepLimits
from baton_engine.settings import EngineSettings
from baton_engine.speculation.ngram import NgramProposer
from baton_engine.tokens import Prompt
from baton_kernels.backend import Blueprint
from baton_kernels.cache import Bytes, GroupSpec, RecurrentStateSpec, SlidingWindowSpec
from baton_kernels.triton.batch import StepSize
from baton_kernels.triton.device import Copies, Device
from baton_kernels.triton.runner import TritonRunner
from baton_prefill.link import MESSAGE_TOKENS
from baton_wire import codec, messages, sockets
from baton_wire.cache_key import CacheKey
from baton_wire.codec import Message
from baton_wire.identity import Identity
from baton_wire.tokens import Tokens
from baton_worker.endpoint import Endpoint
from baton_worker.main_loop import run_worker
from benchmarks.gpu import seeded

_VOCABULARY = 8192
_KV_OF_8B = {"num_hidden_layers": 32, "num_key_value_heads": 8, "num_attention_heads": 8, "head_dim": 128}
_LITTLE_KV = {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_attention_heads": 4, "head_dim": 16}
# The host's work depends on how many blocks there are, and not on their size, which here is 1 KiB.
_STATE = RecurrentStateSpec(layers=101, pieces=1, floats=256)  # Qwen3.5-9B's state takes 101 blocks
_WINDOW = SlidingWindowSpec(layers=5, heads=1, head_size=16, value_size=16, window=1024)  # 5 to a full layer
_GREEDY = messages.Sampling(temperature=0)
_PENALTIES = messages.Sampling(top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1)


class HostWorkload(NamedTuple):
    streams: int
    prompt: int
    output: int
    sampling: messages.Sampling = messages.Sampling()
    groups: tuple[GroupSpec, ...] = ()  # of the cache, besides full attention
    turnover: bool = False  # each request that ends is replaced by a new one


class StandIn(Device):
    captures = True

    def __init__(self, step_seconds: float) -> None:
        super().__init__("stand-in", "stand-in")
        vars(self).update(step_seconds=step_seconds, starts=[], ends=[])

    is_card = False
    step_seconds: float
    starts: list[tuple[float, float]]  # of each step, by the clock and in the thread's own time
    ends: list[float]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        """The sampler's kernels must come before the step can end."""
        if self.ends:
            self.ends[-1] = max(self.ends[-1], time.perf_counter())

    def capture(self, launches: Callable[[], object]) -> Callable[[], object]:
        def replay() -> None:
            self.starts.append((time.perf_counter(), time.thread_time()))
            self.ends.append(max([time.perf_counter(), *self.ends[-1:]]) + self.step_seconds)

        return replay

    def fetch(self, tensors: list[torch.Tensor]) -> Copies:
        results = [torch.zeros(each.shape, dtype=torch.int32) for each in tensors]
        if results[1:]:
            results[1][:, 0] = torch.randint(3, _VOCABULARY, (len(results[1]),))
        return _Pending(results, ready_at=self.ends[-1] if self.ends else 0)


@dataclass(frozen=True)
class _Pending(Copies):
    ready_at: float = 0

    def wait(self, timeout: float) -> list[NDArray[Any]]:
        time.sleep(max(0, self.ready_at - time.perf_counter()))
        return super().wait(timeout)


class StandInRunner(TritonRunner):
    def _checksums(self, size: StepSize) -> torch.Tensor:
        """Nothing is computed, so there are no bits to compare."""
        return torch.zeros(1)

    def stage_blocks(self, data: Bytes, table: int = 0) -> Callable[[Sequence[int]], None]:
        """A card's copy engine moves the bytes. The host makes one call for each block."""
        staged = self._pool.staged(data)

        def queue_copies(blocks: Sequence[int]) -> None:
            for row, _ in zip(staged, blocks, strict=True):
                row[:1].copy_(row[-1:])

        return queue_copies


class Peer:
    """Gateway and prefill worker in one."""

    def __init__(self, address: sockets.Address) -> None:
        self._socket = sockets.connect(zmq.Context(), address, TransportSettings(), 32)

    def send(self, message: Message, *payload: memoryview) -> None:
        self._socket.send_multipart([*codec.encode(message), *payload], copy=False)

    def await_next(self, kind: type) -> Any:
        while (frames := self._socket.recv_multipart())[0] != kind.__name__.encode():
            if frames[0] == b"Heartbeat":
                self.send(messages.Ping())
        return codec.decode(frames)

    def generate(self, name: str, tokens: list[int], output: int, sampling: messages.Sampling) -> None:
        self.send(
            messages.Generate(
                name, [messages.PromptChoices(tokens, output, [messages.Choice(name)])], sampling
            )
        )


@contextmanager
def _engine(
    device: StandIn,
    sizes: dict[str, int],
    limits: StepLimits,
    blocks: int,
    groups: tuple[GroupSpec, ...] = (),
) -> Iterator[tuple[Path, Engine]]:
    usual = {
        "vocab_size": _VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 32,
        "max_position_embeddings": 8192,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = seeded.write(Path(scratch), usual | sizes)
        settings = EngineSettings(backend="reference", cache_dir=folder)
        loaded, graph = loader.load(folder, settings), seeded.spec(folder, settings).encoded_graph
        cache = replace(loaded.spec.cache, groups=loaded.spec.cache.groups + groups)
        spec = replace(loaded.spec, cache=cache, blocks=blocks)
        blueprint = Blueprint(graph, spec.dtype, cache, blocks, limits.max_tokens, limits.max_outputs, folder)
        runner = StandInRunner(blueprint, device)
        yield folder, Engine(LoadedModel(spec, runner, loaded.fingerprint, limits), proposer=NgramProposer())


def _serve(folder: Path, engine: Engine, local_tokens: int, drive: Callable[[Peer], None]) -> None:
    """The peer has a process of its own, so that it shares no interpreter with the worker."""

    def act() -> None:
        try:
            drive(Peer(address))
        finally:
            os.kill(os.getppid(), signal.SIGTERM)

    address = sockets.Address("127.0.0.1", *free_ports(1))
    (peer := multiprocessing.get_context("fork").Process(target=act)).start()
    endpoint = Endpoint(address, TransportSettings(), Identity.read(folder))
    settings = DecodeSettings(local_prefill_tokens=local_tokens)
    run_worker(DecodeWorker(engine, endpoint, settings, GrammarCompiler(folder, _VOCABULARY)), endpoint)
    peer.join()


def _tokens(seed: int, count: int) -> list[int]:
    return random.Random(seed).choices(range(3, _VOCABULARY), k=count)


def steps(load: HostWorkload, step_seconds: float) -> str:
    def drive(peer: Peer) -> None:
        """Lengths vary, so that the streams neither fill their blocks nor end all in one step."""
        requests = load.streams * (5 if load.turnover else 1)
        prompts = [_tokens(number, load.prompt - number % 16) for number in range(requests)]
        sent = ended = 0
        while ended < requests:
            while sent < min(ended + load.streams, requests):
                output = load.output * min(sent + 1, load.streams) // load.streams if load.turnover else 0
                peer.generate(str(sent), prompts[sent], output or load.output, load.sampling)
                sent += 1
            ended += sum(token.finish is not None for token in peer.await_next(Tokens).tokens)

    device, limits = StandIn(step_seconds), StepLimits(load.streams, 16_384, load.streams)
    blocks = load.streams * ((load.prompt + load.output) // 16 + 8 + 400 * len(load.groups))
    with _engine(device, _LITTLE_KV, limits, blocks, load.groups) as (folder, engine):
        _serve(folder, engine, load.prompt, drive)
    # The middle of the run, when every stream has begun and the last requests have yet to end.
    middle = slice(len(device.starts) * 3 // 10, len(device.starts) * 7 // 10)
    whole, own = (1000 * np.diff(each) for each in zip(*device.starts[middle], strict=True))
    idle = max(0.0, whole.mean() - 1000 * step_seconds)
    return f"the host works {own.mean():.2f} ms a step, and the card waits {idle:.2f} ms"


def receiving(prompt: int, rounds: int) -> str:
    def drive(engine: Engine, peer: Peer) -> None:
        size = engine.spec.cache.block_size
        payload = np.ones(MESSAGE_TOKENS // size * engine.kv_cache.entry_bytes(0), np.uint8).data
        content = checksum(payload)
        for number in range(rounds):
            tokens = _tokens(number, prompt + 1)
            peer.generate(str(number), tokens, 1, messages.Sampling())
            need = peer.await_next(messages.Need)
            history = engine.token_history(Prompt(tokens, "", CacheKey()), need.regime)
            for start in range(0, prompt, MESSAGE_TOKENS):
                part = TransferPart(0, range(start // size, (start + MESSAGE_TOKENS) // size))
                peer.send(
                    messages.Blocks(engine.kv_cache.describe(need.transfer, history, part, content)), payload
                )
            assert peer.await_next(messages.Judged).verdict == "accepted"
            peer.await_next(Tokens)

    device = StandIn(0)
    with _engine(device, _KV_OF_8B, StepLimits(1, 16, 1), blocks=prompt // 8) as (folder, engine):
        _serve(folder, engine, 64, partial(drive, engine))
    whole, own = (np.diff(each) / prompt for each in zip(*device.starts[-rounds:], strict=True))
    rate = engine.spec.cache.block_bytes / engine.spec.cache.block_size / statistics.median(whole)
    return f"holds decode's thread {1e6 * np.median(own):.1f} µs a token, and comes at {rate / 1e9:.1f} GB/s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.host", description=__doc__)
    parser.add_argument("--step-ms", type=float, default=20, help="the card's time (default: %(default)s)")
    parser.add_argument("--streams", type=int, default=256, help="(default: %(default)s)")
    parser.add_argument("--prompt", type=int, default=1024, help="a multiple of 64 (default: %(default)s)")
    parser.add_argument("--output", type=int, default=300, help="(default: %(default)s)")
    given = parser.parse_args()
    torch.set_num_threads(1)
    many = HostWorkload(given.streams, given.prompt, given.output)
    workloads = {
        "One stream": many._replace(streams=1),
        "Greedy": many._replace(sampling=_GREEDY),
        "Temperature 1": many,
        "Top-p and penalties": many._replace(sampling=_PENALTIES),
        "Hybrid": many._replace(groups=(_STATE,)),
        "Sliding windows": many._replace(groups=(_WINDOW,)),
        "Turnover": many._replace(prompt=256, output=128, turnover=True),
        "Hybrid with turnover": many._replace(prompt=256, output=128, turnover=True, groups=(_STATE,)),
    }
    for name, load in workloads.items():
        figures = steps(load, given.step_ms / 1000)
        print(
            f"{name} ({load.streams} at a time, {load.prompt} in, {load.output} out): {figures}", flush=True
        )
    print(f"KV of 128 KiB a token {receiving(4 * given.prompt, rounds=6)}")


if __name__ == "__main__":
    main()
