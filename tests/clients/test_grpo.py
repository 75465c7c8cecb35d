"""A whole training run against Baton, twice: TRL's GRPO trainer with a LoRA on SmolLM2-135M."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

from benchmarks.testbed.fleet import Fleet, wait_until

STEPS = 10
WORKER = ["--allow-runtime-updates", "--enable-lora", "--max-loras", 2]
GATEWAY = ["--allow-runtime-updates", "--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]


def start_training(fleet, model, output):
    script = Path(__file__).with_name("grpo.py")
    return subprocess.Popen([sys.executable, "-P", script, model, fleet.url, output, str(STEPS)])


def kill_during_a_request(fleet, trainer):
    """Kill the worker just after it has taken a request, until one has had to resume."""
    (worker,) = fleet.decodes

    def has_trained():
        assert trainer.poll() is None
        return "trl-policy-v3" in fleet.status()["adapters"]

    wait_until(has_trained, "the third adapter", 600)
    while not fleet.status()["resumed"]:
        num_requests = worker.log().count("generating after")
        wait_until(lambda before=num_requests: worker.log().count("generating after") > before, "a request")
        worker.restart()


@pytest.mark.timeout(1200)
def test_the_reward_rises_and_a_second_run_ends_in_the_same_adapter_though_its_worker_is_killed(
    smollm, tmp_path
):
    with Fleet(smollm, prefill=[], decode=[WORKER], gateway=GATEWAY) as fleet:
        with start_training(fleet, smollm, tmp_path / "first") as trainer:
            assert trainer.wait() == 0
        with start_training(fleet, smollm, tmp_path / "second") as trainer:
            try:
                kill_during_a_request(fleet, trainer)
                assert trainer.wait() == 0
            finally:
                trainer.kill()
    history = json.loads((tmp_path / "first/trainer_state.json").read_text())["log_history"]
    rewards = [entry["reward"] for entry in history if "reward" in entry]
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 3, rewards
    first, second = (tmp_path / run / "adapter_model.safetensors" for run in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()
