"""Updates while requests run, workers die, hosts share no disk, and gateways come and go."""

import os
import shutil
import signal
from types import SimpleNamespace

import httpx
import psutil
import pytest

from baton.serve.ports import free_ports
from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import ask, at_once, wait_for_counter
from benchmarks.testbed.checkpoints import write_adapter
from benchmarks.testbed.fleet import Fleet, Service, wait_until
from tests.baton.serving import Serving
from tests.end_to_end.versions.training import (
    LONG,
    PROMPT,
    UPDATES,
    WORKER,
    copies_in,
    load_adapter,
    refused,
    save_checkpoint,
    signed_answer,
    started,
    succeeded,
    update_weights,
)

ONE_AT_A_TIME = ["--kv-cache-memory", "4MiB", "--workers-per-host", 2**30]  # which leaves no memory to spare
FULL_DISK = """
from baton import cli
from baton_kernels.cpu import weight_file

def write(packings, path, size, usual=weight_file._write):
    if "versions" in path.parts:
        raise OSError(28, "No space left on device")
    usual(packings, path, size)

weight_file._write = write
cli.main()
"""


@pytest.mark.bits
def test_a_request_keeps_its_version_on_a_worker_that_starts_on_an_empty_host_after_the_update(
    base, tmp_path
):
    gateway_cache, worker_cache = tmp_path / "gateway", tmp_path / "worker"
    worker, gateway = [*WORKER, "--cache-dir", worker_cache], [*UPDATES, "--cache-dir", gateway_cache]
    with Fleet(base, prefill=[], decode=[worker], gateway=gateway) as fleet:
        succeeded(update_weights(fleet, save_checkpoint(tmp_path / "weights", base, 1)))
        succeeded(load_adapter(fleet, "policy", write_adapter(tmp_path / "adapter", base, 1)))
        expected = ask(fleet, PROMPT, model="policy", **LONG)
        stream = started(fleet, model="policy")
        succeeded(
            load_adapter(fleet, "policy", write_adapter(tmp_path / "adapter", base, 2), load_inplace=True)
        )
        updated = succeeded(update_weights(fleet, save_checkpoint(tmp_path / "weights", base, 2)))
        new = signed_answer(fleet), signed_answer(fleet, model="policy")
        assert new[0][0] == updated["system_fingerprint"]
        fleet.decodes[0].kill()
        assert not stream.ended
        for folder in ("weights", "adapter", "worker/versions"):
            shutil.rmtree(tmp_path / folder)
        fleet.decodes[0].start()
        assert stream.answer() == expected
        assert fleet.status()["resumed"] == 1
        assert (signed_answer(fleet), signed_answer(fleet, model="policy")) == new
        wait_until(
            lambda: len(copies_in(gateway_cache)) == len(copies_in(worker_cache)) == 2, "old copies to go"
        )


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(ONE_AT_A_TIME, id="no room"),
        pytest.param(["--tensor-parallel-size", 2], id="ranks", marks=pytest.mark.ranks),
    ],
)
def test_versions_take_turns_on_a_worker_with_room_for_one(base, tmp_path, flags):
    checkpoint, adapter = (
        save_checkpoint(tmp_path / "weights", base, 3),
        write_adapter(tmp_path / "a", base, 3),
    )
    gateway, length = [*UPDATES, f"--lora-modules=a={adapter}"], {"max_tokens": 1500}
    with Fleet(checkpoint, prefill=[], decode=[WORKER], gateway=gateway) as fresh:
        new = signed_answer(fresh), signed_answer(fresh, model="a")
    with Fleet(base, prefill=[], decode=[[*WORKER, *flags]], gateway=gateway) as fleet:
        old, expected = signed_answer(fleet), ask(fleet, PROMPT, **LONG | length)
        stream = started(fleet, **length)

        def ask_until_new():
            while (signed := signed_answer(fleet)) != new[0]:
                assert signed == old

        at_once(lambda act: act(), [lambda: succeeded(update_weights(fleet, checkpoint)), ask_until_new])
        assert stream.answer() == expected
        assert signed_answer(fleet, model="a") == new[1]
        log = fleet.decodes[0].log()
        assert log.index("Unloading") < log.rindex("Loading a llama")
        mapped = {each.path for each in psutil.Process(fleet.decodes[0].pid).memory_maps()}
        assert ["/versions/" in path for path in mapped if "/weights/" in path] == [True]
        succeeded(update_weights(fleet, base))
        assert signed_answer(fleet) == old
        assert fleet.status()["lost_workers"].get("decode", 0) == 0


@pytest.mark.bits
@pytest.mark.parametrize("flags", [[], ONE_AT_A_TIME], ids=["side by side", "no room"])
def test_weights_that_pass_their_checks_and_then_fail_to_load_are_taken_back(base, tmp_path, flags):
    with Fleet(
        base, prefill=[], decode=[[*WORKER, *flags]], gateway=UPDATES, launcher=["-c", FULL_DISK]
    ) as fleet:
        old = signed_answer(fleet)
        assert "No space left" in refused(update_weights(fleet, save_checkpoint(tmp_path, base, 9)))
        assert signed_answer(fleet) == old


@pytest.mark.bits
def test_gateways_agree_and_outlive_each_other(base, tmp_path):
    with Fleet(base, prefill=[], decode=[WORKER, WORKER], gateway=UPDATES) as fleet:
        (port,) = free_ports(1)
        wiring = ["--port", port, *(f"--decode={each.address}" for each in fleet.decodes)]
        flags = [*UPDATES, "--cache-dir", tmp_path / "second"]
        service = Service(fleet, "gateway", "", wiring, flags, tmp_path / "log")
        second = SimpleNamespace(
            http=httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60), model=None
        )
        succeeded(update_weights(fleet, save_checkpoint(tmp_path / "weights", base, 4)))
        service.start()
        try:
            wait_until(lambda: service.log().count("is ready") == 2, "the second gateway")
            names = {f"a{seed}": write_adapter(tmp_path / str(seed), base, seed) for seed in range(12)}
            at_once(
                lambda name: succeeded(load_adapter((fleet, second)[int(name[1:]) % 2], name, names[name])),
                names,
            )
            answers = {name: signed_answer(fleet, model=name) for name in (None, *names)}
            assert {name: signed_answer(second, model=name) for name in answers} == answers
            wait_until(lambda: len(copies_in(tmp_path / "second")) == 13, "the second gateway's copies")
            fleet.gateway.kill()
            for worker in fleet.decodes:
                worker.kill()
            fleet.decodes[0].start([*WORKER, "--cache-dir", tmp_path / "third"])
            assert {name: signed_answer(second, model=name) for name in answers} == answers
        finally:
            service.kill()


@pytest.mark.bits
def test_an_adapter_is_warmed_across_the_rope_boundary_beside_a_draft_model(tmp_path):
    rope = checkpoints.longrope(8, 400)
    base = checkpoints.write_tokenizer(checkpoints.write(tmp_path / "base", "phi3", dtype="float32", **rope))
    adapter, checkpoint = write_adapter(tmp_path / "a", base, 5), save_checkpoint(tmp_path / "w", base, 5)
    gateway, fields = [*UPDATES, f"--lora-modules=a={adapter}"], LONG | {"max_tokens": 400, "model": "a"}
    with Fleet(checkpoint, prefill=[], decode=[[*WORKER, "--no-speculation"]], gateway=gateway) as fresh:
        expected = signed_answer(fresh, **fields)
    with Fleet(
        base, prefill=[WORKER], decode=[[*WORKER, "--speculative-model", base]], gateway=gateway
    ) as fleet:
        succeeded(update_weights(fleet, checkpoint))
        assert signed_answer(fleet, **fields) == expected
        assert fleet.status()["transfers"] == {"accepted": 2, "recomputed": {}, "rejected": {}}
        wait_for_counter(fleet, "prefill", "cached_tokens", 1)


def test_serve_finds_an_adapters_base_and_restarts_a_worker_on_the_latest_weights(base, tmp_path):
    original = shutil.copytree(base, tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", original, 6, rank=24)
    with Serving(adapter, "--prefill-workers", 0, *UPDATES) as serving:
        serving.wait_ready().model = None
        cards = serving.http.get("/v1/models").json()["data"]
        assert [card["id"] for card in cards] == [str(adapter), str(original)]
        assert signed_answer(serving)[0] == cards[0]["system_fingerprint"] != cards[1]["system_fingerprint"]
        succeeded(update_weights(serving, save_checkpoint(tmp_path / "weights", base, 6)))
        expected = signed_answer(serving)
        for folder in (original, adapter, tmp_path / "weights"):
            shutil.rmtree(folder)
        os.kill(serving.ready_workers()["decode"], signal.SIGKILL)
        assert signed_answer(serving) == expected


def test_serve_applies_an_adapter_that_lies_beside_its_base(base, tmp_path):
    folder = write_adapter(shutil.copytree(base, tmp_path / "both"), base, 9)
    apart = write_adapter(tmp_path / "apart", base, 9)
    with Serving(
        folder, "--served-model-name=tuned", f"--lora-modules=apart={apart}", "--prefill-workers=0"
    ) as serving:
        serving.wait_ready().model = None
        default = signed_answer(serving)
        assert default == signed_answer(serving, model="apart")
        assert default[1:] != signed_answer(serving, model="tuned-base")[1:]


@pytest.mark.bits
def test_serve_stops_at_an_adapter_that_does_not_fit(base, tmp_path):
    with Serving(base, "--lora-modules", f"wide={write_adapter(tmp_path, base, 7, rank=24)}") as serving:
        assert serving.process.wait(60) == 1
        assert f"wide: The adapter in {tmp_path} cannot be used. It has rank 24" in serving.output()


@pytest.mark.bits
def test_a_worker_without_the_flags_refuses_an_update_by_name(base, tmp_path):
    with Fleet(base, prefill=[], decode=[[]], gateway=UPDATES) as fleet:
        assert "needs --allow-runtime-updates" in refused(update_weights(fleet, base))
        fleet.decodes[0].restart(UPDATES)
        assert "--enable-lora" in refused(load_adapter(fleet, "a", write_adapter(tmp_path, base, 8)))
