import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from baton.cli import main
from benchmarks.testbed.fleet import wait_until
from tests.baton.serving import Serving, is_gone


def test_a_pasted_vllm_line_serves_and_ctrl_c_leaves_nothing(tiny_llama):
    flags = [
        "--max_model_len",
        777,
        "--async-scheduling",
        "--enforce-eager",
        "-tp",
        1,
        "--api-key",
        "sesame",
        "sesame-2",
        "--decode-workers",
        2,
    ]
    with Serving(tiny_llama, *flags) as serving:
        output = serving.wait_ready().output()
        assert "--async-scheduling has no effect" in output
        assert "777 tokens" in output.partition("Serving")[2]
        assert len(serving.children) == 4
        assert "sesame" not in output + str([child.cmdline() for child in serving.children])
        assert serving.http.get("/status").status_code == 401
        assert serving.http.get("/status", headers={"X-Api-Key": "sesame-2"}).status_code == 200

        suggestion = output.partition("Try:")[2].strip().partition("\n\n")[0]
        environment = {"PATH": os.environ["PATH"], "YOUR_KEY": "sesame"}
        answer = subprocess.run(suggestion, shell=True, env=environment, capture_output=True, check=True)
        assert json.loads(answer.stdout)["usage"]["completion_tokens"] > 0

        serving.process.send_signal(signal.SIGINT)
        assert serving.process.wait(60) == 0
        assert all(map(is_gone, serving.children))
        assert "Traceback" not in serving.output()


def test_dead_and_frozen_workers_are_replaced_and_sigkill_leaves_nothing(tiny_llama):
    impatient = (
        "from baton import cli; from baton.serve import supervisor; supervisor._FROZEN_TICKS = 20; cli.main()"
    )
    with Serving(tiny_llama, program=[sys.executable, "-P", "-c", impatient]) as serving:
        reference, old = serving.wait_ready().complete(), serving.ready_workers()
        for pid in (serving.process.pid, *old.values()):
            assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
        os.kill(old["decode"], signal.SIGKILL)
        os.kill(old["prefill"], signal.SIGSTOP)
        wait_until(lambda: len(set(serving.ready_workers().values()) - set(old.values())) == 2, "new workers")
        assert serving.wait_ready().complete() == reference
        assert len(serving.children) == 3

        serving.children[-1].suspend()
        serving.process.kill()
        wait_until(lambda: all(map(is_gone, serving.children)), "the children to die")


def test_sigterm_lets_a_running_stream_finish(tiny_llama):
    body = {
        "model": str(tiny_llama),
        "prompt": "Hello",
        "max_tokens": 1500,
        "ignore_eos": True,
        "stream": True,
    }
    with Serving(tiny_llama, "--prefill-workers", 0) as serving:
        with serving.wait_ready().http.stream("POST", "/v1/completions", json=body) as response:
            serving.process.terminate()
            *_, last, done = filter(None, response.iter_lines())
        assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
        assert serving.process.wait(60) == 0
        assert all(map(is_gone, serving.children))
        after = serving.output().partition("Draining")[2].splitlines()[1:]
        assert {line.split()[1] for line in after} == {"INFO"}


def test_a_fault_in_the_workers_stops_everything_and_is_shown_once(tiny_llama, tmp_path):
    broken = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with Serving(broken) as serving:
        assert serving.process.wait(60) == 1
        output = serving.output()
        assert output.count("baton: ") == 1
        assert "safetensors" in output.partition("baton: ")[2]
        assert "Traceback" not in output


def test_a_taken_port_is_refused_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="1"):
        main(["serve", "./no-such-folder", "--port", str(taken.getsockname()[1])])
    assert "already in use. Change --port" in capsys.readouterr().err
