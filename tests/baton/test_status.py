import pytest

from baton.cli import main
from baton.serve.ports import free_ports
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from benchmarks.testbed.fleet import Fleet
from tests.baton.json_server import json_server
from tests.services.gateway.scripted import ScriptedWorker, gateway_for


def test_status_names_the_field_in_which_workers_differ(tiny_llama, capsys):
    with Fleet(tiny_llama, prefill=[["--block-size", "32"]], gateway=["--api-key", "sesame"]) as fleet:
        body = {"model": fleet.model, "prompt": list(range(100, 300)), "max_tokens": 1}
        fleet.post("/v1/completions", body).raise_for_status()
        main(["status", fleet.url, "--api-key", "sesame"])
        output = capsys.readouterr().out
        assert all(str(worker.pid) in output for worker in fleet.workers)
        assert "0 accepted, 1 recomputed (kv_format 1)" in output
        assert "To align the workers, check --block-size." in output
        assert "1 finished, 0 cancelled, 0 failed. Workers: 0 lost, 0 restarted." in output
        assert output.partition("Workers differ in ")[2].splitlines() == [
            "kv_format.block_size:",
            f"  32: prefill {fleet.prefills[0].address}",
            f"  16: decode {fleet.decodes[0].address}",
        ]

        with pytest.raises(SystemExit, match="1"):
            main(["status", fleet.url])
        assert "--api-key" in capsys.readouterr().err

        fleet.decodes[0].kill()
        fleet.wait_for(lambda status: any(worker["state"] != "ready" for worker in status["workers"]))
        with pytest.raises(SystemExit, match="No decode worker is ready"):
            main(["status", fleet.url, "--api-key", "sesame"])


def test_status_says_which_fingerprint_is_served_and_who_stands_by(smollm, capsys):
    workers = [ScriptedWorker(model=name) for name in "aab"]
    with gateway_for(load_model(smollm, "m", GatewaySettings()), workers) as gateway:
        main(["status", gateway.url])
        output = capsys.readouterr().out
        assert [line.split()[2] for line in output.splitlines()[1:4]] == ["ready", "ready", "standby"]
        assert f"New requests get the fingerprint {workers[0].fingerprint.digest[:12]}." in output
        assert f"Standing by with another fingerprint: {workers[2].address}." in output
        assert (
            f'standby{{role="decode",worker="{workers[2].address}"}} 1.0' in gateway.http.get("/metrics").text
        )
        assert "baton_fingerprints 2.0" in gateway.http.get("/metrics").text
        with pytest.raises(SystemExit, match="0"):
            main(["--version"])
        assert capsys.readouterr().out.endswith(f"baton {gateway.http.get('/version').json()['version']}\n")


def test_status_says_when_nothing_answers(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["status", f"127.0.0.1:{free_ports(1)[0]}"])
    assert "No answer from http://127.0.0.1" in capsys.readouterr().err


def test_status_says_when_another_kind_of_server_answers(capsys):
    with json_server(lambda *_: (200, {"ok": True})) as url, pytest.raises(SystemExit, match="1"):
        main(["status", url])
    assert "not a Baton gateway" in capsys.readouterr().err
