"""Many updates under load, with workers killed during some. Every answer is that of the version it names."""

import itertools
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.testbed.checkpoints import write_adapter
from benchmarks.testbed.fleet import Fleet, wait_until
from tests.end_to_end.versions.training import (
    UPDATES,
    WORKER,
    copies_in,
    load_adapter,
    save_checkpoint,
    signed_answer,
    succeeded,
    update_weights,
)

# One of each for the base and for the adapter. The long ones outlast an update, and meet the kills.
REQUESTS = [
    {"model": model, "max_tokens": length, "temperature": 1, "seed": length, "cache_salt": "shared"}
    for model in (None, "policy")
    for length in (8, 300)
]
# New weights get a new KV pool, whose pages become resident only as the worker uses them or idles. The pool
# is small here, so that this does not look like a leak.
SMALL_WORKER = [*WORKER, "--kv-cache-memory", "2MiB"]


def footprint(fleet, cache):
    """Measure the disk, and the services that are never killed, once the old versions have gone."""
    fleet.wait_ready()
    wait_until(lambda: len(copies_in(cache)) == 2, lambda: f"only the current copies, not {copies_in(cache)}")
    services = [psutil.Process(each.pid) for each in (fleet.gateway, *fleet.prefills, fleet.decodes[0])]
    return {
        "memory": [each.memory_info().rss for each in services],
        "files": [each.num_fds() for each in services],
        "disk": sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()),
    }


@pytest.mark.parametrize(
    "num_updates", [4, pytest.param(100, marks=[pytest.mark.bits, pytest.mark.timeout(900)])]
)
def test_every_answer_is_that_of_a_fresh_server_on_the_version_that_it_names(
    base, tmp_path, cache_folder, num_updates
):
    """Odd updates replace the adapter and even ones the weights, each time in the trainer's same folder."""
    heard, footprints, is_over = defaultdict(set), [], threading.Event()

    def keep_asking(number):
        while not is_over.is_set():
            fingerprint, answer = signed_answer(fleet, **REQUESTS[number])
            heard[fingerprint, number].add((*answer.tokens, *answer.logprobs))

    def update(number):
        if number % 2:
            folder = write_adapter(tmp_path / "adapter", base, number)
            return succeeded(load_adapter(fleet, "policy", folder, load_inplace=True))
        return succeeded(update_weights(fleet, save_checkpoint(tmp_path / "weights", base, number)))

    gateway = [
        *UPDATES,
        f"--lora-modules=policy={write_adapter(tmp_path / 'adapter', base, -1)}",
    ]
    with (
        Fleet(base, prefill=[SMALL_WORKER], decode=[SMALL_WORKER] * 2, gateway=gateway) as fleet,
        ThreadPoolExecutor(len(REQUESTS) + 1) as threads,
    ):
        update(0)
        clients = [threads.submit(keep_asking, number) for number in range(len(REQUESTS))]
        try:
            for number in range(1, num_updates + 1):
                updating = threads.submit(update, number)
                if number % 7 == 2:  # so during both kinds of update
                    fleet.decodes[1].restart()
                fingerprint = updating.result()["system_fingerprint"]
                short = 2 * (number % 2)
                wait_until(
                    lambda key=(fingerprint, short): key in heard or any(each.done() for each in clients),
                    "an answer of the new version",
                )
                if number in (num_updates // 4, num_updates):
                    footprints.append(footprint(fleet, cache_folder))
        finally:
            is_over.set()
        for client in clients:
            client.result()
        print(footprints, fleet.status()["resumed"], "resumed", fleet.status()["requests"])

    for weights in range(0, num_updates + 1, 2):
        adapters = {
            f"a{seed}": write_adapter(tmp_path / "adapters" / str(seed), base, seed)
            for seed in (weights - 1, weights + 1)
        }
        modules = [f"--lora-modules={name}={folder}" for name, folder in adapters.items()]
        checkpoint = save_checkpoint(tmp_path / "fresh", base, weights)
        with Fleet(checkpoint, prefill=[], decode=[WORKER], gateway=modules) as fresh:
            for (number, request), name in itertools.product(enumerate(REQUESTS), adapters):
                fingerprint, answer = signed_answer(fresh, **request | {"model": request["model"] and name})
                assert heard.pop((fingerprint, number), set()) <= {(*answer.tokens, *answer.logprobs)}
    assert not heard, "no fresh server gives these fingerprints"

    early, late = footprints
    assert late["disk"] < 1.05 * early["disk"]
    if num_updates >= 100:
        for before, after in zip(early["memory"], late["memory"], strict=True):
            assert after < 1.1 * before
        assert all(after <= before + 8 for before, after in zip(early["files"], late["files"], strict=True))
