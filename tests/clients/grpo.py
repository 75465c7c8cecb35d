"""Trains a LoRA with TRL's GRPO against a Baton server: `python grpo.py MODEL URL OUTPUT STEPS`."""

import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_client, vllm_generation
from trl.trainer import grpo_trainer


def brevity(completions, **_):
    """Reward a completion for having few characters."""
    return [-len(text) for text in completions]


class SeedEachStep(TrainerCallback):
    """TRL sends no seed, and Baton would then draw one for each request."""

    def on_step_begin(self, args, state, control, **_):
        trainer.vllm_generation.generation_kwargs["seed"] = args.seed + state.global_step


# TRL checks that vLLM is installed, though it needs only HTTP to send a LoRA to a server.
for module in (vllm_client, vllm_generation, grpo_trainer):
    module.is_vllm_available = lambda min_version="0": min_version <= "0.28.0"

model, url, output, steps = sys.argv[1:]
set_seed(0)  # before the adapter is initialized
trainer = GRPOTrainer(
    model,
    brevity,
    GRPOConfig(
        output,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=int(steps),
        learning_rate=2e-3,
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=6,
        top_k=20,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
    ),
    train_dataset=Dataset.from_dict({"prompt": ["She told me it was"]}),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[SeedEachStep()],
)
trainer.train()
trainer.save_model()
trainer.save_state()
