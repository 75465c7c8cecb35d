"""What a trainer does to a server: it saves adapters and checkpoints, and has them loaded."""

import shutil

from safetensors.numpy import load_file, save_file

from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import answer_of, body
from benchmarks.testbed.clients import Stream
from benchmarks.testbed.fleet import wait_until

UPDATES = ["--allow-runtime-updates"]
WORKER = [*UPDATES, "--enable-lora", "--max-loras", 2, "--kv-cache-memory", "32MiB", "--threads", 1]
PROMPT = list(range(100, 200))  # long enough for a prefill worker
LONG = {"max_tokens": 6000, "temperature": 1, "seed": 1}
WEIGHTS = "model.safetensors"


def write_base(folder):
    return checkpoints.write_tokenizer(checkpoints.write(folder, "llama", dtype="float32"))


def save_checkpoint(folder, base, seed):
    shutil.copytree(base, folder, dirs_exist_ok=True)
    tensors = load_file(base / WEIGHTS)
    save_file(
        {
            name: each + 0.05 * checkpoints.noise(f"{seed} {name}", each.shape)
            for name, each in tensors.items()
        },
        folder / WEIGHTS,
    )
    return folder


def load_adapter(server, name, folder, **fields):
    return server.http.post(
        "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)} | fields
    )


def update_weights(server, folder):
    return server.http.post("/update_weights_from_disk", json={"model_path": str(folder)})


def succeeded(response):
    assert response.status_code == 200, response.text
    return response.json()


def refused(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def signed_answer(server, **fields):
    """Return the fingerprint that a response names, and its answer."""
    reply = succeeded(server.http.post("/v1/completions", json=body(server, PROMPT, **fields)))
    return reply["system_fingerprint"], answer_of(reply)


def started(fleet, **fields):
    stream = Stream(fleet, PROMPT, **LONG | fields)
    wait_until(lambda: stream.so_far.tokens, "the first token")
    return stream


def copies_in(cache):
    return sorted(path.name for path in cache.glob("versions/*"))
