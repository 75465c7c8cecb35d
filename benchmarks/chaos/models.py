"""The run's seeded models, and the fleet that serves them."""

import json
from pathlib import Path

from benchmarks.testbed import checkpoints
from benchmarks.testbed.rig import SMALL_POOL, Rig

ADAPTERS = ("red", "green", "blue")
IMAGE_TOKEN_PIXELS = 32  # the side of the square that one token of an image covers

# SmolLM2 has no tokens for images, so three that it never prints in a chat stand in. The first has the id
# that Mistral 3's config expects.
_PROCESSOR = {
    "image_token": "<issue_closed>",
    "image_break_token": "<issue_comment>",
    "image_end_token": "<issue_start>",
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<issue_closed>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)


def _write_generator(folder: Path, tokenizer: Path) -> Path:
    rope = checkpoints.longrope(8, checkpoints.BOUNDARY)
    checkpoints.write(folder, "mistral", tokenizer=tokenizer, wrapper="mistral3", sliding_window=None, **rope)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


def _write_embedder(folder: Path) -> Path:
    """Write a decoder whose sentence-transformers files make it embed, by the mean of its hidden states."""
    checkpoints.write_tokenizer(checkpoints.write(folder, "llama", tie_word_embeddings=True))
    kinds = {"": "Transformer", "pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    (folder / "pooling/config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    return folder


def new_rig(folder: Path, tokenizer: Path) -> Rig:
    """Write the models under `folder`, and return their fleet. `tokenizer` is SmolLM2's folder."""
    generator = _write_generator(folder / "generator", tokenizer)
    modules = [
        f"--lora-modules={name}={checkpoints.write_adapter(folder / name, generator, seed)}"
        for seed, name in enumerate(ADAPTERS)
    ]
    # With fewer slots than adapters, requests wait for a slot and adapters are evicted.
    workers = [[*SMALL_POOL, "--kv-disk-size=64MiB", "--enable-lora", "--max-loras=2"]] * 2
    return Rig(
        generator,
        prefill=workers,
        decode=workers,
        embedder=_write_embedder(folder / "embedder"),
        encode=[[]] * 2,
        gateway=["--worker-wait=90", *modules],
        kv_disk=True,
    )
