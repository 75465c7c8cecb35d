"""Runs `baton run-batch`, and reads what it wrote."""

import json

from baton.cli import main


def run_batch(model, source, target, *flags):
    """Returns the exit status."""
    try:
        main(["run-batch", str(model), "-i", str(source), "-o", str(target), "--prefill-workers=0", *flags])
    except SystemExit as stop:
        return stop.code
    return 0


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
