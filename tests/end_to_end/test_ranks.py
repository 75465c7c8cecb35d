"""Workers of several ranks, as real processes."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton.serve.ports import free_ports
from baton.serve.ranks import share_of_cores
from baton_config.settings import StartupError
from baton_engine.ranks.interfaces import bind_nccl
from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import ask, at_once, body, wait_for_counter
from benchmarks.testbed.clients import Stream, sent
from benchmarks.testbed.fleet import Fleet, wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.rig import Rig
from tests.baton.serving import Serving, is_gone
from tests.end_to_end.faults import raising
from tests.engine.families import CASES

BATON = (sys.executable, "-P", "-m", "baton")
PROMPTS = [random_prompt(length) for length in (70, 290)]
# Among so few tokens a text repeats itself, so that there are drafts.
SAMPLED = {"temperature": 1, "seed": 3, "max_tokens": 40, "logit_bias": {30: 12, 31: 11}}


def written(folder, case, **changes):
    family, fields = CASES[case]
    wide = {"hidden_size": 256, "intermediate_size": 288, "num_attention_heads": 4}  # or little is divided
    return checkpoints.write_tokenizer(checkpoints.write(folder, family, **fields | wide | changes))


def size(ranks):
    return [f"--tensor-parallel-size={ranks}"]


def answers(fleet):
    return at_once(lambda prompt: ask(fleet, prompt, **SAMPLED), PROMPTS)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return written(tmp_path_factory.mktemp("dense"), "qwen2")


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        ("qwen3.5 with experts", [(2, 1), (1, 3)]),
        *(
            pytest.param(case, [(2, 1), (1, 4), (3, 2)], marks=pytest.mark.ranks)
            for case in ("llama 3", "gpt-oss", "granite 4")
        ),
    ],
)
def test_kv_goes_between_workers_of_any_sizes_and_no_bit_moves(tmp_path, case, sizes):
    flags = ["--quantization=int4", "--kv-cache-dtype=fp8"]
    with Fleet(written(tmp_path, case), prefill=[flags], decode=[[*flags, "--no-speculation"]]) as fleet:
        expected = answers(fleet)
        for pair in sizes:
            for worker, ranks in zip(fleet.workers, pair, strict=True):
                worker.restart(flags + size(ranks), wait=False)
            before = fleet.wait_ready()
            assert tuple(fleet.entry(worker)["ranks"] for worker in fleet.workers) == pair
            assert answers(fleet) == expected
            accepted = before["transfers"]["accepted"] + len(PROMPTS)
            assert fleet.status()["transfers"] == before["transfers"] | {"accepted": accepted}
            wait_for_counter(fleet, "decode", "accepted_draft_tokens", 1)


@pytest.mark.parametrize("fault", ["kill", pytest.param("suspend", marks=pytest.mark.ranks)])
def test_a_lost_rank_is_a_lost_worker(dense, fault):
    with Rig(dense, prefill=[], decode=[size(2), []]) as rig:
        group, spare = rig.decodes
        spare.kill()
        expected = ask(rig, PROMPTS[0], **SAMPLED)
        (follower,) = psutil.Process(group.pid).children()
        listening = [each for rank in (follower, follower.parent()) for each in rank.net_connections()]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}

        rig.brake(group).slow(after=5)
        stream = Stream(rig, PROMPTS[0], **SAMPLED)
        wait_until(rig.brake(group).holds, "a held step")
        spare.restart()
        group.expected = False
        getattr(follower, fault)()
        rig.brake(group).release()
        assert stream.answer() == expected and rig.status()["resumed"] == 1
        wait_until(lambda: group.exit_code() == 1 and is_gone(follower), "both ranks to end")


@pytest.mark.parametrize("case", ["qwen2", "qwen3.5 with experts"])
def test_a_step_that_raises_fails_its_request_and_the_others_keep_their_bits(tmp_path, case):
    shutil.copy(raising.__file__, tmp_path / "sitecustomize.py")
    model, env = written(tmp_path / "model", case), {"PYTHONPATH": str(tmp_path)}
    with Rig(model, prefill=[], decode=[size(2)], env=env) as rig:
        (group,), expected = rig.decodes, ask(rig, PROMPTS[0], **SAMPLED)
        for first in (raising.ON_ALL_RANKS, raising.BEFORE_THE_MODEL, raising.IN_A_DRAW, raising.ON_RANK_1):
            rig.brake(group).slow(after=3)
            stream = Stream(rig, PROMPTS[0], **SAMPLED)
            wait_until(rig.brake(group).holds, "a held step")
            with ThreadPoolExecutor() as threads:
                response = threads.submit(rig.post, "/v1/completions", body(rig, [first, 20, 21]))
                rig.wait_for(lambda status: rig.entry(group, status)["waiting"] == 1)
                rig.release()
            assert (response.result().status_code, response.result().json()["error"]["code"]) == (
                500,
                "step_failed",
            )
            assert stream.answer() == expected
        assert group.exit_code() is None and rig.wait_idle()["resumed"] == 0

        # One rank that stops between two collectives leaves the others out of step, and is as good as lost.
        group.expected = False
        with sent(rig, [raising.INSIDE_THE_MODEL, 20, 21]):
            wait_until(group.exit_code, "the worker to end")


def test_nccl_takes_the_interface_of_the_ranks_own_address():
    addresses = [
        (name, each) for name, own in psutil.net_if_addrs().items() for each in own
        if each.family in (socket.AF_INET, socket.AF_INET6)
    ]  # fmt: skip
    for name, address in addresses:
        bind_nccl(address.address, environment := {})
        assert environment == {"NCCL_SOCKET_IFNAME": f"={name}", "NCCL_SOCKET_FAMILY": address.family.name}
    bind_nccl("127.0.0.1", environment := {"NCCL_SOCKET_IFNAME": "ib"})
    assert environment == {"NCCL_SOCKET_IFNAME": "ib"}
    with pytest.raises(StartupError, match="NCCL_SOCKET_IFNAME"):
        bind_nccl("203.0.113.7", {})  # reserved for documentation; it is only compared with local addresses


def test_nccl_is_bound_before_its_group_is_made(monkeypatch):
    import torch

    from baton_engine.ranks.group import RankGroup

    class Nccl:
        Options = dict

        def __init__(self, *_):
            self.interface = os.environ["NCCL_SOCKET_IFNAME"]

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    server = socket.create_server(("127.0.0.1", 0))
    assert RankGroup(0, 1, server.getsockname(), server, lambda: None)._nccl.interface == "=lo"


@pytest.fixture
def second_machine(dense):
    (port,), started = free_ports(1), []
    flags = [*size(2), "--nnodes=2", f"--master-port={port}"]

    def start(command, *own):
        words = [*BATON, command, str(dense), *flags, "--node-rank=1", *own]
        started.append(subprocess.Popen(words, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield flags, start
    for process in started:
        process.kill()
        process.communicate()


def test_two_halves_form_one_worker_and_serve_restarts_it(dense, second_machine):
    flags, start = second_machine
    other = psutil.Process(start("serve", "--prefill-workers=0").pid)
    with Serving(dense, "--prefill-workers=0", *flags) as serving:
        before, text = serving.wait_ready().ready_workers(), serving.complete()
        other.children()[0].kill()
        wait_until(lambda: serving.ready_workers() not in ({}, before), serving.output)
        assert serving.complete() == text


def test_ranks_that_differ_refuse_to_start_and_name_the_field(dense, second_machine):
    flags, start = second_machine
    other = start("decode", "--kv-cache-dtype=int8")
    (port,) = free_ports(1)
    words = [*BATON, "decode", str(dense), *flags, f"--listen=tcp://127.0.0.1:{port}"]
    first = subprocess.run(words, capture_output=True, text=True, timeout=120)
    for message in (first.stderr, other.communicate(timeout=60)[1]):
        assert "kv_format.dtype is bfloat16 at rank 0 and int8 at rank 1" in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-parallel-size 2 --master-addr 0.0.0.0", "--insecure-transport"),
        ("--tensor-parallel-size 3 --nnodes 2", "cannot be divided equally"),
        ("--node-rank 1", "the last is 0"),
    ],
)
def test_a_wrong_layout_is_refused_before_anything_starts(flags, message):
    done = subprocess.run([*BATON, "decode", "no-model", *flags.split()], capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr


def test_ranks_take_numa_nodes_or_equal_parts_of_one():
    nodes, cores = [{0, 1, 4, 5}, {2, 3, 6, 7}], set(range(8))
    assert [share_of_cores(cores, nodes, rank, 2) for rank in range(2)] == nodes
    assert [share_of_cores(cores, nodes, rank, 4) for rank in range(4)] == [{0, 1}, {4, 5}, {2, 3}, {6, 7}]
    assert [share_of_cores({0, 1}, nodes, rank, 2) for rank in range(2)] == [{0}, {1}]
    assert share_of_cores({0, 1}, [], 2, 3) == {0, 1}


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("case", "line"),
    [
        (
            "phi-4-mini",
            "--tensor-parallel-size 4 --max-seq_len-to-capture 128000 --disable_custom_all_reduce "
            "--trust-remote-code",
        ),
        (
            "minimax-m2",
            """--tensor-parallel-size=2 --async-scheduling
            --compilation-config='{"cudagraph_mode": "FULL_AND_PIECEWISE"}' --max-num-batched-tokens=16384
            --tool-call-parser=minimax_m2 --reasoning-parser=minimax_m2_append_think --enable-auto-tool-choice
            --trust-remote-code --safetensors-load-strategy=eager --enable-prefix-caching --kv-cache-dtype=fp8
            --attention-backend=ROCM_AITER_UNIFIED_ATTN --gpu-memory-utilization=0.78""",
        ),
    ],
)
def test_a_published_command_line_starts_and_passes_verify(tmp_path, case, line):
    family, fields = CASES[case]
    folder = checkpoints.write_tokenizer(checkpoints.write(tmp_path, family, **fields))
    with Serving(folder, *shlex.split(line)) as serving:
        words = [*BATON, "verify", serving.wait_ready().url, f"--boundary={checkpoints.BOUNDARY}"]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0 and done.stdout.count("pass") >= 4, done.stdout + done.stderr
