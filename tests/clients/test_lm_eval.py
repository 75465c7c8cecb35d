"""lm-evaluation-harness, on a task whose five examples are the same for every question."""

import lm_eval
from lm_eval.tasks import TaskManager

from benchmarks.testbed.answers import counter
from benchmarks.testbed.fleet import Fleet
from tests.paths import ROOT

QUESTIONS = ROOT / "benchmarks/harness/questions.jsonl"
TASK = {
    "task": "shared_examples",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(QUESTIONS), "train": str(QUESTIONS)}},
    "test_split": "test",
    "fewshot_split": "train",
    "fewshot_config": {"sampler": "first_n"},
    "num_fewshot": 5,
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nOptions: {{choices | join(', ')}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}


def evaluate(server, folder):
    """Every log-likelihood, and how many tokens decode has computed."""
    place = {"model": server.model, "tokenizer": str(folder), "base_url": f"{server.url}/v1/completions"}
    run = lm_eval.simple_evaluate(
        "local-completions",
        place,
        tasks=[dict(TASK)],
        limit=8,
        task_manager=TaskManager(include_defaults=False),
    )
    return [sample["filtered_resps"] for sample in run["samples"][TASK["task"]]], counter(
        server, "decode", "computed_tokens"
    )


def test_shared_examples_are_scored_once_and_no_score_moves(smollm):
    runs = []
    for flags in ([], ["--no-enable-prefix-caching"]):
        with Fleet(smollm, prefill=[], decode=[flags]) as server:
            runs.append(evaluate(server, smollm))
    (cached, less), (plain, more) = runs
    assert cached == plain
    assert 5 * less < more
