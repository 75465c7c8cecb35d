import socket

import pytest

from baton.cli import main


def test_ping_tells_a_worker_from_a_port_that_is_only_open(tiny_server, capsys, monkeypatch):
    main(["ping", tiny_server.decodes[0].address])
    assert capsys.readouterr().out == f"The decode worker at {tiny_server.decodes[0].address} is ready.\n"

    monkeypatch.setattr("baton.ping.SILENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SystemExit, match="No answer"):
        main(["ping", f"127.0.0.1:{silent.getsockname()[1]}"])
