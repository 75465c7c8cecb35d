"""Every family gives the same bits from KV that was sent, from its own, and across a worker's death."""

import pytest

from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import ask, at_once
from benchmarks.testbed.clients import Stream
from benchmarks.testbed.fleet import wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.rig import Rig
from tests.engine import driving
from tests.engine.families import CASES, deferring_relatives

PROMPTS = [random_prompt(length) for length in (70, 290)]  # neither crosses a rope boundary
ONE_CASE_EACH = {family: case for case, (family, _) in CASES.items()}.values()
SAMPLED = {"temperature": 1, "seed": 3}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """One gateway serves every family, since its config names no shape."""
    folder = checkpoints.write_tokenizer(checkpoints.write(tmp_path_factory.mktemp("gateway"), "llama"))
    with Rig(folder, decode=[(), ()]) as rig:
        (folder / "config.json").write_text("{}")
        rig.gateway.restart()
        yield rig


@pytest.mark.parametrize("case", deferring_relatives(pytest.mark.bits, ONE_CASE_EACH))
def test_transfer_and_failover_change_no_bit(rig, case, tmp_path):
    family, fields = CASES[case]
    checkpoints.write(tmp_path, family, **fields)
    driving.load(tmp_path)  # the workers then find its config read and its weights packed
    for worker in rig.workers:
        worker.restart(model=tmp_path, wait=False)
    before = rig.wait_ready()

    sent = at_once(lambda prompt: ask(rig, prompt, **SAMPLED), PROMPTS)
    rig.prefills[0].kill()
    rig.wait_for(lambda status: rig.entry(rig.prefills[0], status)["state"] != "ready")
    assert [ask(rig, prompt, **SAMPLED) for prompt in PROMPTS] == sent

    for worker in rig.decodes:
        rig.brake(worker).slow(after=5)
    stream = Stream(rig, PROMPTS[0], **SAMPLED)
    (victim,) = wait_until(lambda: [each for each in rig.decodes if rig.brake(each).holds()], "a held step")
    wait_until(lambda: stream.so_far.tokens, "the first tokens")
    victim.kill()
    rig.release()
    assert stream.answer() == sent[0]

    after, accepted = rig.status(), before["transfers"]["accepted"] + len(PROMPTS)
    assert after["transfers"] == before["transfers"] | {"accepted": accepted}
    assert after["resumed"] == before["resumed"] + 1
