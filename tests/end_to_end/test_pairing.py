"""A gateway never uses a worker of another model."""

import json
import shutil

from benchmarks.testbed.fleet import Fleet


def test_a_worker_with_another_tokenizer_is_shown_with_the_reason_and_unused(tiny_llama, tmp_path):
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))

    with Fleet(tiny_llama, prefill=[], gateway=["--worker-wait", "0"]) as fleet:
        [decode], asked = fleet.decodes, {"prompt": "a", "max_tokens": 1}
        decode.restart(model=other, wait=False)
        entry = fleet.entry(decode, fleet.wait_for(lambda status: status["workers"][0]["reason"]))
        assert entry["state"] == "incompatible" and "another tokenizer" in entry["reason"]
        assert fleet.post("/v1/completions", asked).status_code == 503
        decode.restart()
        assert fleet.entry(decode)["reason"] is None
        assert fleet.post("/v1/completions", asked).status_code == 200
