"""Time to the first token of a long prompt: computed, and then from disk in a server that has restarted."""

import argparse
import contextlib
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.client import BenchmarkError
from benchmarks.servers import Recipe, Server

_TOKENS = 4000


def _answer(server: Server, prompt: list[int]) -> tuple[float, object]:
    body = {"model": server.model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
    began = time.perf_counter()
    choices = replace(server.remote, timeout=600).call("/v1/completions", body)["choices"]
    return time.perf_counter() - began, choices


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.restart", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for number in range(arguments.rounds):
        prompt, lives = random.Random(number).choices(range(1000, 20_000), k=_TOKENS), []
        with tempfile.TemporaryDirectory() as folder:
            recipe = Recipe.baton("Baton", f"--kv-disk-cache={folder}", model=arguments.model)
            for _ in range(2):
                with contextlib.closing(Server(recipe, recipe.command, Path(folder))) as server:
                    server.wait_ready()
                    _answer(server, [0])
                    lives.append(_answer(server, prompt))
                    while server.counters() != server.counters():  # until it has stopped writing
                        pass
        (computed, expected), (read, answer) = lives
        if answer != expected:
            raise BenchmarkError("The answer from disk has other bits.")
        print(
            f"computed {computed:.2f} s, from disk {read:.3f} s: {computed / read:.1f}x, with the same bits"
        )


if __name__ == "__main__":
    main()
