"""The stage that runs `baton serve` with a prefill worker, and two decode workers to fail over between."""

import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from baton import lifeline
from baton.ports import free_ports
from baton.remote import Remote, RemoteError
from benchmarks.gpu.setting import Setting, verdict

_BATON = sys.executable, "-m", "baton"


def serve(setting: Setting) -> Iterator[str]:
    (port,) = free_ports(1)
    remote, layers = (
        Remote(f"http://127.0.0.1:{port}", timeout=600),
        max(1, setting.sizes["num_hidden_layers"] // 4),
    )
    flags = (
        f"--port={port}", "--backend=triton", f"--dtype={setting.dtype}", "--prefill-workers=1",
        "--decode-workers=2", "--local-prefill-tokens=24", "--no-speculation",
        f"--cache-dir={setting.scratch}", f"--max-model-len={setting.size(8192, 512)}",
        f'--hf-overrides={{"num_hidden_layers": {layers}}}',
    )  # fmt: skip
    environment = os.environ | {lifeline.PARENT: str(os.getpid())}
    server = subprocess.Popen([*_BATON, "serve", setting.model(), *flags], env=environment, stdout=sys.stderr)

    def await_workers(count: int, wanted: Callable[[Any], bool]) -> Any:
        while server.poll() is None:
            with suppress(RemoteError):
                if len(found := [*filter(wanted, remote.call("/status")["workers"])]) >= count:
                    return found
            time.sleep(0.02)
        raise SystemExit("The server has stopped.")

    def ask(prompt: list[int], tokens: int, salt: str) -> Any:
        body = {"prompt": prompt, "max_tokens": tokens, "seed": 1, "logprobs": 1, "ignore_eos": True}
        logprobs = remote.call("/v1/completions", body | {"cache_salt": salt})["choices"][0]["logprobs"]
        return list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))

    try:
        await_workers(3, lambda worker: worker["state"] == "ready")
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
    finally:
        server.send_signal(signal.SIGINT)
        server.wait()
