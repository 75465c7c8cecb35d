"""The command, which prints the report, and fails if a request was lost or a feature was not exercised."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from baton.download import models
from benchmarks import chaos
from benchmarks.chaos.run import run


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.chaos", description=chaos.__doc__.splitlines()[0]
    )
    for flag, default in (("--requests", 2000), ("--faults", 200), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    tokenizer = models.fetch_config("HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BATON_CACHE_DIR"] = str(Path(folder, "cache"))
        report = run(Path(folder), tokenizer, arguments.requests, arguments.faults, arguments.seed)
    print(json.dumps(vars(report) | {"unexercised": report.unexercised()}, indent=1))
    sys.exit(bool(report.lost or report.unexercised()))


if __name__ == "__main__":
    main()
