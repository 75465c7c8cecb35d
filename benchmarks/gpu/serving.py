"""The stages that run `baton serve`."""

import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from baton.remote import Remote, RemoteError
from baton.serve import lifeline
from baton.serve.ports import free_ports
from benchmarks import client
from benchmarks.gpu import shapes
from benchmarks.gpu.setting import Setting, table_row, verdict

_BATON = sys.executable, "-m", "baton"


class _RunningServer(NamedTuple):
    remote: Remote
    process: "subprocess.Popen[bytes]"

    def await_workers(self, count: int, wanted: Callable[[Any], bool]) -> Any:
        while self.process.poll() is None:
            with suppress(RemoteError):
                if len(found := [*filter(wanted, self.remote.call("/status")["workers"])]) >= count:
                    return found
            time.sleep(0.02)
        raise SystemExit("The server has stopped.")


@contextmanager
def _served(setting: Setting, workers: int, *flags: str) -> Iterator[_RunningServer]:
    (port,) = free_ports(1)
    usual = f"--port={port}", "--backend=triton", f"--dtype={setting.dtype}", f"--cache-dir={setting.scratch}"
    environment = os.environ | {lifeline.PARENT: str(os.getpid())}
    command = [*_BATON, "serve", str(setting.checkpoint()), *usual, *flags]
    process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
    try:
        server = _RunningServer(Remote(f"http://127.0.0.1:{port}", timeout=600), process)
        server.await_workers(workers, lambda worker: worker["state"] == "ready")
        yield server
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def http(setting: Setting) -> Iterator[str]:
    """Measure one worker's throughput over HTTP, with default settings and prefill included."""
    streams, length, tokens = setting.size(256, 2), setting.size(256, 20), setting.size(128, 2)
    generator, vocabulary = random.Random(0), range(3, setting.config()["vocab_size"])

    def bodies(count: int) -> list[dict[str, Any]]:
        usual = {
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return [usual | {"prompt": generator.choices(vocabulary, k=length)} for _ in range(count)]

    with _served(setting, 1, "--prefill-workers=0") as server:
        client.drive(server.remote.url, bodies(2), 2)
        figures = client.figures(
            client.drive(server.remote.url, bodies(setting.size(4, 1) * streams), streams)
        )
    workload = f"Over HTTP: {streams} streams, {length} in and {tokens} out"
    yield table_row(shapes.LLAMA, workload, figures["tokens_per_second"])


def failover(setting: Setting) -> Iterator[str]:
    """Check that failover changes no bit, with one prefill worker and two decode workers."""
    layers = max(1, setting.config()["num_hidden_layers"] // 4)
    flags = (
        "--prefill-workers=1", "--decode-workers=2", "--local-prefill-tokens=24", "--no-speculation",
        f"--max-model-len={setting.size(8192, 512)}", f'--hf-overrides={{"num_hidden_layers": {layers}}}',
    )  # fmt: skip

    def ask(prompt: list[int], tokens: int, salt: str) -> Any:
        body = {"prompt": prompt, "max_tokens": tokens, "seed": 1, "logprobs": 1, "ignore_eos": True}
        logprobs = remote.call("/v1/completions", body | {"cache_salt": salt})["choices"][0]["logprobs"]
        return list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))

    with _served(setting, 3, *flags) as server:
        remote, await_workers = server.remote, server.await_workers
        prompt, began = random.Random(0).choices(range(3, 300), k=setting.size(8000, 40)), time.perf_counter()
        ask(prompt, 1, "timed")
        seconds = time.perf_counter() - began
        (prefill,) = await_workers(
            1, lambda worker: worker["counters"].get("sent_tokens", 0) >= len(prompt) - 16
        )
        rate = prefill["counters"]["sent_bytes"] / seconds
        yield f"{len(prompt):,} tokens of {layers} layers are computed and shipped at {rate / 1e9:.2f} GB/s"

        prompt, tokens = prompt[: setting.size(500, 40)], setting.size(2000, 8)
        expected = ask(prompt, tokens, "whole")
        await_workers(3, lambda worker: not worker["running"])
        with ThreadPoolExecutor(1) as thread:
            answer, before = thread.submit(ask, prompt, tokens, "cut"), await_workers(0, lambda _: True)
            steps = {worker["pid"]: worker["steps"] for worker in before if worker["role"] == "decode"}
            (busy,) = await_workers(1, lambda worker: worker["steps"] > steps.get(worker["pid"], 2**62) + 1)
            os.kill(busy["pid"], signal.SIGKILL)
            same, status = answer.result() == expected, remote.call("/status")
        yield verdict("Same bits after a worker is killed", same and status["resumed"] == 1)
        yield verdict(
            "Every transfer is accepted",
            status["transfers"]["accepted"] > 2 and not status["transfers"]["recomputed"],
        )
        if setting.is_card:  # its prompts would take the interpreter hours
            checked = subprocess.run([*_BATON, "verify", remote.url], stdout=subprocess.PIPE, text=True)
            yield verdict(
                f"baton verify ({checked.stdout.rpartition(': ')[2].strip()})", not checked.returncode
            )
