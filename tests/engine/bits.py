"""Hashes of tokens and log-probabilities, pinned in bits.json.

python -m tests.engine.bits   # pins them anew, after a change that is meant to move them
"""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from baton_kernels.cpu import _native
from tests import checkpoints
from tests.engine import driving
from tests.engine.families import CASES

PINNED = Path(__file__).with_suffix(".json")
NUMERICS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "bfloat16, fp8 KV": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
    "int8, int8 KV": {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "int8"},
}
PROMPTS = [[(7 * at * at + length) % 997 for at in range(length)] for length in (1, 38, 95, 270)]


def hashes(folder, isa):
    found = {}
    for name, settings in NUMERICS.items():
        engine = driving.load(folder, cpu_isa=isa, threads=1, **settings)
        answers = [driving.generate(engine, PROMPTS, temperature=heat, seed=5) for heat in (0, 1)]
        answers = [[[pick[:3] for pick in picks] for picks in each] for each in answers]
        found[name] = hashlib.sha256(json.dumps(answers).encode()).hexdigest()[:16]
    return found


def main():
    pinned = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BATON_CACHE_DIR"] = scratch
        for case, (family, fields) in CASES.items():
            folder = checkpoints.write(Path(scratch, case), family, **fields)
            pinned[case] = {isa: hashes(folder, isa) for isa in _native.instruction_sets()}
    PINNED.write_text(json.dumps(pinned, indent=1) + "\n")


if __name__ == "__main__":
    main()
