"""Hashes of tokens and log-probabilities, which every CPU must give. They are pinned in bits.json.

python -m tests.engine.bits   # pins them and the self-test's answers anew; raise REVISION if one has moved
"""

import hashlib
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from baton_kernels.cpu import self_test
from benchmarks.testbed import checkpoints
from tests.engine import driving
from tests.engine.families import CASES
from tests.kernels import adapters, encoders, toys
from tests.kernels.models import EDGES

PINNED = Path(__file__).with_suffix(".json")
NUMERICS = {
    "float32": {"dtype": "float32"},
    "float32, int8 KV": {"dtype": "float32", "kv_cache_dtype": "int8"},
    "bfloat16": {"dtype": "bfloat16"},
    "bfloat16, e4m3 KV": {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"},
    "bfloat16, e5m2 KV": {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e5m2"},
    "int8, int8 KV": {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "int8"},
    "int4": {"dtype": "bfloat16", "quantization": "int4"},
}
PROMPTS = [[(7 * at * at + length) % 997 for at in range(length)] for length in (1, 38, 270)]


def pinned(name):
    return json.loads(PINNED.read_text())[name]


def of_model(folder, isa):
    """Greedy and sampled, for each of NUMERICS."""
    found = {}
    for name, settings in NUMERICS.items():
        engine = driving.load(folder, cpu_isa=isa, threads=1, kv_cache_memory=2**24, **settings)
        assert engine.runner.device == isa
        draws = ({"temperature": 0}, {"temperature": 1, "top_p": 0.9, "seed": 5})
        answers = [driving.generate(engine, PROMPTS, max_tokens=6, **draw) for draw in draws]
        found[name] = hashlib.sha256(json.dumps(answers).encode()).hexdigest()[:16]
    return found


def of_edges(isa):
    """Of every output of the toys with denormals, and with widths that are no multiple of a register."""
    found = {}
    for name, (model, rows, settings) in EDGES.items():
        runner = toys.runner(model, isa, **settings)
        assert runner.device == isa
        found[name] = toys.outputs(runner, rows, steps=(1, 2, 200))
    for dtype in ("float32", "bfloat16"):
        found[f"adapters, {dtype}"] = adapters.outputs(
            adapters.runner(isa, dtype, adapters.ADAPTERS), [2, 0, 3]
        )
        rarer = replace(adapters.rarer_kinds(dtype), isa=isa)
        found[f"rarer adapters, {dtype}"] = adapters.outputs(
            adapters.loaded("cpu", rarer, adapters.rarer_adapters()), [5, 0]
        )
        for name, model in encoders.ENCODERS.items():
            encoder = encoders.encoder(model, isa, dtype)
            assert (encoder.device, encoder.arithmetic) == (isa, self_test.ARITHMETIC)
            found[f"encoder: {name}, {dtype}"] = encoder.encode(encoders.inputs(model, (4, 36)))
    return {name: hashlib.sha256(outputs.tobytes()).hexdigest()[:16] for name, outputs in found.items()}


def main():
    tested = [*toys.CACHES, ("float32", None), ("bfloat16", None)]
    known = {self_test.name_of(*types): self_test.answer("portable", *types) for types in tested}
    self_test.KNOWN_ANSWERS.write_text(json.dumps(known, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BATON_CACHE_DIR"] = scratch
        found = {"edges": of_edges("portable")}
        for case, (family, fields) in CASES.items():
            found[case] = of_model(checkpoints.write(Path(scratch, case), family, **fields), "portable")
    PINNED.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
