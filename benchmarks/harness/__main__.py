"""Score a small task through a running `baton serve --dtype float32` and through transformers."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from baton.remote import Remote, RemoteError

_TOLERANCE = 0.001  # on the log-likelihood of a whole answer


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    likelihoods: list[float]  # of every choice of every question
    greedy: list[bool]


def _evaluate(command: str, backend: str, arguments: str) -> Scores:
    with tempfile.TemporaryDirectory() as out:
        words = ["--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", "8"]
        words += ["--tasks", "task.yaml", "--log_samples", "--output_path", out]
        run = subprocess.run([command, *words], cwd=Path(__file__).parent, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"lm_eval failed with {backend}:\n{run.stderr[-2000:]}")
        (results,) = json.loads(next(Path(out).rglob("results_*.json")).read_bytes())["results"].values()
        samples = map(json.loads, next(Path(out).rglob("samples_*.jsonl")).read_bytes().splitlines())
    answers = [
        answer
        for sample in sorted(samples, key=lambda one: one["doc_id"])
        for answer in sample["filtered_resps"]
    ]
    return Scores(
        {name: results[f"{name},none"] for name in ("acc", "acc_norm")},
        [float(likelihood) for likelihood, _ in answers],
        [str(greedy) == "True" for _, greedy in answers],
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.harness", description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="(default: %(default)s)")
    parser.add_argument("--lm-eval", default="lm_eval", help="the harness's command (default: %(default)s)")
    arguments = parser.parse_args()
    if (found := shutil.which(arguments.lm_eval)) is None:
        sys.exit(f"There is no {arguments.lm_eval}. Install 'lm-eval[api,hf]', and name it with --lm-eval.")
    command, url = str(Path(found).absolute()), arguments.url.rstrip("/")
    try:
        model = Remote(url).call("/v1/models")["data"][0]["id"]
    except RemoteError as error:
        sys.exit(str(error))
    source = Path(model).absolute() if Path(model).is_dir() else model

    ours = _evaluate(
        command,
        "local-completions",
        f"model={model},tokenizer={source},tokenizer_backend=huggingface,base_url={url}/v1/completions",
    )
    theirs = _evaluate(command, "hf", f"pretrained={source},dtype=float32")
    pairs = zip(ours.likelihoods, theirs.likelihoods, strict=True)
    gap, one, other = max((abs(one - other), one, other) for one, other in pairs)
    print(f"local-completions: {ours.metrics}\nhf: {theirs.metrics}")
    print(f"Largest difference among {len(ours.likelihoods)} log-likelihoods: {gap:.2g} ({one} and {other})")
    if gap > _TOLERANCE or (ours.metrics, ours.greedy) != (theirs.metrics, theirs.greedy):
        sys.exit("The two back ends disagree. Is the server running with --dtype float32?")


if __name__ == "__main__":
    main()
